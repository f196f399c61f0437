// Package cu binds the parts of the CUDA driver API and of NVRTC that the library
// uses. A method is one driver call unless it says otherwise, and a failure is a
// *device.CallError.
//
// The driver keeps a current context for each thread. Except for those about
// devices, calls belong between Enter and Leave.
package cu

import (
	"fmt"
	"runtime"
	"sync"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/dl"
	"github.com/residency/residency/internal/sigguard"
)

// The driver's handles.
type (
	// Device is a CUdevice.
	Device int32
	// Context is a CUcontext.
	Context uintptr
	// Stream is a CUstream.
	Stream uintptr
	// Event is a CUevent.
	Event uintptr
	// Module is a CUmodule.
	Module uintptr
	// Function is a CUfunction.
	Function uintptr
	// Ptr is a CUdeviceptr.
	Ptr uint64
)

// A Lib is a loaded and initialised driver. It is immutable.
type Lib struct {
	init, version, errorName,
	deviceCount, deviceGet, deviceName, totalMem, deviceAttribute, canAccessPeer,
	retainPrimary, releasePrimary, push, pop, current, contextDevice, enablePeer,
	alloc, free, memInfo, granularity, addressRange, pointerAttribute, register, unregister,
	upload, download, copy, copyPeer, copy2D, memset,
	streamCreate, streamDestroy, streamSync, streamWait, streamContext,
	eventCreate, eventDestroy, eventRecord, eventQuery,
	moduleLoad, moduleUnload, function, functionAttribute, setFunctionAttribute, launch dl.Proc

	create, release, export, importHandle, reserve, unreserve, mapHandle, unmap, setAccess dl.Proc

	uuid      dl.Proc // since CUDA 11.4
	paramInfo dl.Proc // since CUDA 12.4
}

// Advice tells a user how to get a driver.
const Advice = "install NVIDIA's GPU driver, for CUDA 11 or later; the CUDA toolkit is not needed"

// Load opens the system's driver, once.
func Load() (*Lib, error) { return loadOnce() }

var loadOnce = sync.OnceValues(func() (*Lib, error) {
	if runtime.GOOS == "windows" {
		return Open("nvcuda.dll")
	}
	return Open("libcuda.so.1")
})

// Open loads and initialises the named driver. Its error wraps
// device.ErrNoDriver.
func Open(name string) (*Lib, error) {
	defer sigguard.Enter().Leave()
	l := new(Lib)
	lib, err := dl.Open(name)
	if err == nil {
		err = lib.Bind(l.symbols())
	}
	if err == nil {
		l.uuid, l.paramInfo = lib.Find("cuDeviceGetUuid_v2"), lib.Find("cuFuncGetParamInfo")
		err = l.call(&l.init, 0)
	}
	if err != nil {
		return nil, fmt.Errorf("%w for CUDA: %w; %s", device.ErrNoDriver, err, Advice)
	}
	return l, nil
}

// symbols has the names that cuda.h gives these functions. Without the suffix
// they are older ones, with 32-bit sizes.
func (l *Lib) symbols() map[string]*dl.Proc {
	return map[string]*dl.Proc{
		"cuInit":                         &l.init,
		"cuDriverGetVersion":             &l.version,
		"cuGetErrorName":                 &l.errorName,
		"cuDeviceGetCount":               &l.deviceCount,
		"cuDeviceGet":                    &l.deviceGet,
		"cuDeviceGetName":                &l.deviceName,
		"cuDeviceTotalMem_v2":            &l.totalMem,
		"cuDeviceGetAttribute":           &l.deviceAttribute,
		"cuDeviceCanAccessPeer":          &l.canAccessPeer,
		"cuDevicePrimaryCtxRetain":       &l.retainPrimary,
		"cuDevicePrimaryCtxRelease_v2":   &l.releasePrimary,
		"cuCtxPushCurrent_v2":            &l.push,
		"cuCtxPopCurrent_v2":             &l.pop,
		"cuCtxGetCurrent":                &l.current,
		"cuCtxGetDevice":                 &l.contextDevice,
		"cuCtxEnablePeerAccess":          &l.enablePeer,
		"cuMemAlloc_v2":                  &l.alloc,
		"cuMemFree_v2":                   &l.free,
		"cuMemGetInfo_v2":                &l.memInfo,
		"cuMemGetAllocationGranularity":  &l.granularity,
		"cuMemGetAddressRange_v2":        &l.addressRange,
		"cuMemCreate":                    &l.create,
		"cuMemRelease":                   &l.release,
		"cuMemExportToShareableHandle":   &l.export,
		"cuMemImportFromShareableHandle": &l.importHandle,
		"cuMemAddressReserve":            &l.reserve,
		"cuMemAddressFree":               &l.unreserve,
		"cuMemMap":                       &l.mapHandle,
		"cuMemUnmap":                     &l.unmap,
		"cuMemSetAccess":                 &l.setAccess,
		"cuPointerGetAttribute":          &l.pointerAttribute,
		"cuMemHostRegister_v2":           &l.register,
		"cuMemHostUnregister":            &l.unregister,
		"cuMemcpyHtoDAsync_v2":           &l.upload,
		"cuMemcpyDtoHAsync_v2":           &l.download,
		"cuMemcpyDtoDAsync_v2":           &l.copy,
		"cuMemcpyPeerAsync":              &l.copyPeer,
		"cuMemcpy2DAsync_v2":             &l.copy2D,
		"cuMemsetD8Async":                &l.memset,
		"cuStreamCreate":                 &l.streamCreate,
		"cuStreamDestroy_v2":             &l.streamDestroy,
		"cuStreamSynchronize":            &l.streamSync,
		"cuStreamWaitEvent":              &l.streamWait,
		"cuStreamGetCtx":                 &l.streamContext,
		"cuEventCreate":                  &l.eventCreate,
		"cuEventDestroy_v2":              &l.eventDestroy,
		"cuEventRecord":                  &l.eventRecord,
		"cuEventQuery":                   &l.eventQuery,
		"cuModuleLoadDataEx":             &l.moduleLoad,
		"cuModuleUnload":                 &l.moduleUnload,
		"cuModuleGetFunction":            &l.function,
		"cuFuncGetAttribute":             &l.functionAttribute,
		"cuFuncSetAttribute":             &l.setFunctionAttribute,
		"cuLaunchKernel":                 &l.launch,
	}
}

// call calls a function that takes no Go memory.
func (l *Lib) call(p *dl.Proc, args ...uintptr) error { return l.status(p, dl.Call(p, args...)) }

// get calls a function whose first argument, added here, is where it stores an
// integer or a handle.
func get[T ~uintptr | ~uint64 | ~int32](l *Lib, p *dl.Proc, args ...uintptr) (T, error) {
	f := dl.NewFrame()
	defer f.Free()
	all := [5]uintptr{f.Word(0)}
	if err := l.status(p, f.Call(p, append(all[:1], args...)...)); err != nil {
		return 0, err
	}
	return T(f.Words[0]), nil
}
