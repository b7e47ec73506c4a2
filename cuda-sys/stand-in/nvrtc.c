// Enough of NVRTC to be found and chosen. It compiles nothing.
//
// A copy named libnvrtc.so.N reports version N.0. It supports sm_1, which no real NVRTC does, so
// that a test can tell it from an installed one, and sm_N, so that a test can tell copies apart.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static int major_version(void) {
    static const char anchor;
    Dl_info self;
    return dladdr(&anchor, &self) ? atoi(strrchr(self.dli_fname, '.') + 1) : 0;
}

int nvrtcVersion(int *major, int *minor) { *major = major_version(), *minor = 0; return 0; }
int nvrtcGetNumSupportedArchs(int *count) { *count = 2; return 0; }
int nvrtcGetSupportedArchs(int *archs) { archs[0] = 1, archs[1] = major_version(); return 0; }
const char *nvrtcGetErrorString(void) { return "the stand-in compiles nothing"; }

#define REFUSE(function) int function(void) { return 11; /* NVRTC_ERROR_INTERNAL_ERROR */ }
REFUSE(nvrtcCreateProgram)
REFUSE(nvrtcDestroyProgram)
REFUSE(nvrtcCompileProgram)
REFUSE(nvrtcGetProgramLogSize)
REFUSE(nvrtcGetProgramLog)
REFUSE(nvrtcGetCUBINSize)
REFUSE(nvrtcGetCUBIN)
