#!/usr/bin/env bash
# Regenerates src/sys/ from the CUDA 12.0 headers. Newer libraries export every symbol of 12.0,
# whereas newer headers name symbols that 12.0 lacks.
#
# Usage: generate.sh INCLUDE_DIR    (needs bindgen-cli 0.73 and libclang)
set -euo pipefail
include=$(realpath "${1:?usage: generate.sh INCLUDE_DIR}")
cd "$(dirname "$0")"
grep -q '^#define CUDA_VERSION 12000$' "$include/cuda.h" ||
    { echo "$include does not hold the CUDA 12.0 headers" >&2; exit 1; }

# nccl.h declares its bfloat16 only where CUDA's exists, which is in C++.
bf16=-D__CUDA_BF16_TYPES_EXIST__

# generate MODULE HEADER "FUNCTIONS" "TYPES THAT NO FUNCTION MENTIONS"
# The one `extern` block becomes a `functions!` table, so that nothing is linked at build time.
generate() {
    local allow=() name
    for name in $3; do allow+=(--allowlist-function "$name(_v[0-9])?"); done
    for name in ${4-}; do allow+=(--allowlist-type "$name"); done
    bindgen "$include/$2" "${allow[@]}" --merge-extern-blocks --no-doc-comments --no-layout-tests \
        --default-enum-style newtype_global --no-prepend-enum-name --with-derive-default \
        --use-core --rust-target 1.85 --rust-edition 2024 \
        --rustfmt-configuration-file "$PWD/../rustfmt.toml" -- -I "$include" "$bf16" |
        sed 's/^unsafe extern "C" {$/functions! {/' >"src/sys/$1.rs"
}

generate driver cuda.h "
    cuInit cuDriverGetVersion cuGetErrorName cuGetErrorString
    cuDeviceGet cuDeviceGetCount cuDeviceGetName cuDeviceGetAttribute
    cuDevicePrimaryCtxRetain cuCtxSetCurrent cuCtxSynchronize
    cuStreamCreate cuStreamDestroy cuStreamQuery cuStreamSynchronize cuStreamWaitEvent
    cuStreamBeginCapture cuStreamEndCapture
    cuGraphInstantiateWithFlags cuGraphLaunch cuGraphDestroy cuGraphExecDestroy
    cuEventCreate cuEventDestroy cuEventRecord cuEventSynchronize cuEventElapsedTime
    cuModuleLoadDataEx cuModuleUnload cuModuleGetFunction cuFuncSetAttribute
    cuLaunchKernel cuLaunchKernelEx
    cuMemGetInfo cuMemAlloc cuMemFree cuMemAllocAsync cuMemFreeAsync cuMemHostRegister cuMemHostUnregister
    cuMemcpyHtoDAsync cuMemcpyDtoHAsync cuMemcpyDtoDAsync cuMemsetD8Async cuPointerGetAttributes
    cuMemGetAllocationGranularity cuMemAddressReserve cuMemAddressFree
    cuMemCreate cuMemRelease cuMemMap cuMemUnmap cuMemSetAccess" \
    "CUstream_flags CUevent_flags"

generate nvrtc nvrtc.h "
    nvrtcVersion nvrtcGetErrorString nvrtcGetNumSupportedArchs nvrtcGetSupportedArchs
    nvrtcCreateProgram nvrtcDestroyProgram nvrtcCompileProgram
    nvrtcGetProgramLogSize nvrtcGetProgramLog nvrtcGetCUBINSize nvrtcGetCUBIN"

generate cublaslt cublasLt.h "
    cublasLtCreate cublasLtDestroy cublasLtGetVersion cublasLtGetStatusString
    cublasLtMatmulDesc(Create|Destroy|SetAttribute)
    cublasLtMatrixLayout(Create|Destroy|SetAttribute)
    cublasLtMatmulPreference(Create|Destroy|SetAttribute)
    cublasLtMatmulAlgoGetHeuristic cublasLtMatmul" \
    "cublasOperation_t cublasLtEpilogue_t cublasLtReductionScheme_t"

generate cudnn cudnn.h "
    cudnnCreate cudnnDestroy cudnnSetStream cudnnGetVersion cudnnGetCudartVersion
    cudnnGetErrorString cudnnGetLastErrorString
    cudnnBackend(CreateDescriptor|DestroyDescriptor|SetAttribute|GetAttribute|Finalize|Execute)" \
    "cudnnDataType_t cudnnConvolutionMode_t cudnnBackend(HeurMode|NumericalNote|BehaviorNote)_t"

generate nccl nccl.h "
    ncclGetVersion ncclGetErrorString ncclGetLastError ncclGetUniqueId
    ncclCommInitRank ncclCommGetAsyncError ncclCommAbort ncclCommDestroy
    ncclAllReduce ncclBroadcast"
