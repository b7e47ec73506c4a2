//! The graph API's one kind of object: a bag of attributes that is filled, finalized and read.

use std::ptr::null_mut;
use std::sync::Arc;

use crate::Result;
use crate::library::{Shared, call};
use crate::sys::cudnn::{
    self as sys, Api, cudnnBackendAttributeName_t as Name, cudnnBackendAttributeType_t as Type,
};

/// A Rust type whose bytes cuDNN takes as an attribute of type `TYPE`.
pub(super) trait Value: Copy {
    const TYPE: Type;
}

macro_rules! values {
    ($($rust:ty => $type:ident,)*) => {
        $(impl Value for $rust { const TYPE: Type = sys::$type; })*
    };
}

values! {
    i64 => CUDNN_TYPE_INT64,
    f32 => CUDNN_TYPE_FLOAT,
    f64 => CUDNN_TYPE_DOUBLE,
    crate::DevicePtr => CUDNN_TYPE_VOID_PTR,
    sys::cudnnHandle_t => CUDNN_TYPE_HANDLE,
    sys::cudnnBackendDescriptor_t => CUDNN_TYPE_BACKEND_DESCRIPTOR,
    sys::cudnnDataType_t => CUDNN_TYPE_DATA_TYPE,
    sys::cudnnConvolutionMode_t => CUDNN_TYPE_CONVOLUTION_MODE,
    sys::cudnnBackendHeurMode_t => CUDNN_TYPE_HEUR_MODE,
    sys::cudnnBackendNumericalNote_t => CUDNN_TYPE_NUMERICAL_NOTE,
    sys::cudnnBackendBehaviorNote_t => CUDNN_TYPE_BEHAVIOR_NOTE,
}

#[derive(Debug)]
pub(super) struct Descriptor {
    api: Api,
    raw: Shared<sys::cudnnBackendDescriptor_t>,
    /// The descriptors that its attributes name, since cuDNN does not promise to copy them.
    parts: Vec<Arc<Descriptor>>,
}

impl Descriptor {
    pub fn new(api: &Api, kind: sys::cudnnBackendDescriptorType_t) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the result goes to a local.
        unsafe { call!(api, cudnnBackendCreateDescriptor(kind, &mut raw)) }?;
        Ok(Self { api: *api, raw: Shared(raw), parts: Vec::new() })
    }

    pub fn raw(&self) -> sys::cudnnBackendDescriptor_t {
        self.raw.0
    }

    pub fn with<T: Value>(self, name: Name, values: &[T]) -> Result<Self> {
        let (count, values) = (values.len() as i64, values.as_ptr().cast());
        // SAFETY: the values have the stated type and count, and handles among them are alive.
        unsafe {
            call!(self.api, cudnnBackendSetAttribute(self.raw(), name, T::TYPE, count, values))
        }?;
        Ok(self)
    }

    pub fn with_part(mut self, name: Name, part: impl Into<Arc<Self>>) -> Result<Self> {
        let part = part.into();
        let raw = part.raw();
        self.keep(part);
        self.with(name, &[raw])
    }

    /// Keeps alive a descriptor that this one was derived from.
    pub fn keep(&mut self, part: Arc<Self>) {
        self.parts.push(part);
    }

    pub fn finalize(self) -> Result<Self> {
        // SAFETY: the descriptor and its parts are alive.
        unsafe { call!(self.api, cudnnBackendFinalize(self.raw())) }?;
        Ok(self)
    }

    /// Reads a list, into slots that start as `blank`.
    pub fn get<T: Value>(&self, name: Name, blank: T) -> Result<Vec<T>> {
        let mut values = vec![blank; self.count(name, T::TYPE)?];
        let filled = self.read(name, &mut values)?;
        values.truncate(filled);
        Ok(values)
    }

    /// Reads a list of descriptors of one kind.
    pub fn get_parts(
        &self,
        name: Name,
        kind: sys::cudnnBackendDescriptorType_t,
    ) -> Result<Vec<Self>> {
        let count = self.count(name, sys::CUDNN_TYPE_BACKEND_DESCRIPTOR)?;
        let mut parts =
            (0..count).map(|_| Self::new(&self.api, kind)).collect::<Result<Vec<_>>>()?;
        let filled = self.read(name, &mut parts.iter().map(Self::raw).collect::<Vec<_>>())?;
        parts.truncate(filled);
        Ok(parts)
    }

    /// Fills the first slots, and says how many.
    pub fn read<T: Value>(&self, name: Name, slots: &mut [T]) -> Result<usize> {
        if slots.is_empty() {
            return Ok(0);
        }
        let (room, slots, mut count) = (slots.len() as i64, slots.as_mut_ptr().cast(), 0);
        // SAFETY: the slots have the stated type and count, and descriptors among them are alive.
        unsafe {
            call!(
                self.api,
                cudnnBackendGetAttribute(self.raw(), name, T::TYPE, room, &mut count, slots)
            )
        }?;
        Ok(count as usize)
    }

    fn count(&self, name: Name, kind: Type) -> Result<usize> {
        let mut count = 0;
        // SAFETY: with no slots, cuDNN writes only the count.
        unsafe {
            call!(
                self.api,
                cudnnBackendGetAttribute(self.raw(), name, kind, 0, &mut count, null_mut())
            )
        }?;
        Ok(count as usize)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: this is the only owner.
        unsafe { (self.api.cudnnBackendDestroyDescriptor)(self.raw.0) };
    }
}
