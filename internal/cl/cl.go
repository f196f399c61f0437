// Package cl binds the parts of OpenCL 1.2 that the library uses. A method is
// one driver call unless it says otherwise, and a failure is a
// *device.CallError. Load, or Platforms, must succeed before anything else is
// called.
package cl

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
	// Platform is a cl_platform_id.
	Platform uintptr
	// Device is a cl_device_id.
	Device uintptr
	// Context is a cl_context.
	Context uintptr
	// Queue is a cl_command_queue.
	Queue uintptr
	// Mem is a cl_mem.
	Mem uintptr
	// Program is a cl_program.
	Program uintptr
	// Kernel is a cl_kernel.
	Kernel uintptr
	// Event is a cl_event.
	Event uintptr
)

// api is written once, by Load.
var api struct {
	getPlatformIDs, getPlatformInfo, getDeviceIDs, getDeviceInfo,
	createContext, retainContext, releaseContext,
	createQueue, retainQueue, releaseQueue, getQueueInfo, flush, finish,
	createBuffer, createSubBuffer, releaseMem, getMemInfo, mapBuffer, unmap,
	read, write, copy, readRect, writeRect, copyRect, fill, ndRange, marker, barrier,
	programWithSource, programWithBinary, buildProgram, releaseProgram, getProgramInfo, getBuildInfo,
	createKernel, releaseKernel, setKernelArg, getKernelInfo, getArgInfo, getGroupInfo,
	waitForEvents, getEventInfo, retainEvent, releaseEvent, setEventCallback,
	createUserEvent, setUserEventStatus dl.Proc
}

// Advice tells a user how to get a driver.
const Advice = "install the OpenCL driver for your GPU, or PoCL to use the CPU " +
	"(Debian and Ubuntu: ocl-icd-libopencl1 and pocl-opencl-icd)"

// Load loads the system's OpenCL, once. Its error wraps device.ErrNoDriver.
func Load() error { return loadOnce() }

var loadOnce = sync.OnceValue(func() error { return load(libraryNames()...) })

func libraryNames() []string {
	switch runtime.GOOS {
	case "windows":
		return []string{"OpenCL.dll"}
	case "darwin":
		return []string{"/System/Library/Frameworks/OpenCL.framework/OpenCL", "libOpenCL.dylib"}
	default:
		return []string{"libOpenCL.so.1", "libOpenCL.so"}
	}
}

func load(names ...string) error {
	defer sigguard.Enter().Leave()
	lib, err := dl.Open(names...)
	if err == nil {
		err = lib.Bind(symbols())
	}
	if err != nil {
		return fmt.Errorf("%w for OpenCL: %w; %s", device.ErrNoDriver, err, Advice)
	}
	return nil
}

func symbols() map[string]*dl.Proc {
	return map[string]*dl.Proc{
		"clGetPlatformIDs":             &api.getPlatformIDs,
		"clGetPlatformInfo":            &api.getPlatformInfo,
		"clGetDeviceIDs":               &api.getDeviceIDs,
		"clGetDeviceInfo":              &api.getDeviceInfo,
		"clCreateContext":              &api.createContext,
		"clRetainContext":              &api.retainContext,
		"clReleaseContext":             &api.releaseContext,
		"clCreateCommandQueue":         &api.createQueue,
		"clRetainCommandQueue":         &api.retainQueue,
		"clReleaseCommandQueue":        &api.releaseQueue,
		"clGetCommandQueueInfo":        &api.getQueueInfo,
		"clFlush":                      &api.flush,
		"clFinish":                     &api.finish,
		"clCreateBuffer":               &api.createBuffer,
		"clCreateSubBuffer":            &api.createSubBuffer,
		"clReleaseMemObject":           &api.releaseMem,
		"clGetMemObjectInfo":           &api.getMemInfo,
		"clEnqueueMapBuffer":           &api.mapBuffer,
		"clEnqueueUnmapMemObject":      &api.unmap,
		"clEnqueueReadBuffer":          &api.read,
		"clEnqueueWriteBuffer":         &api.write,
		"clEnqueueCopyBuffer":          &api.copy,
		"clEnqueueReadBufferRect":      &api.readRect,
		"clEnqueueWriteBufferRect":     &api.writeRect,
		"clEnqueueCopyBufferRect":      &api.copyRect,
		"clEnqueueFillBuffer":          &api.fill,
		"clEnqueueNDRangeKernel":       &api.ndRange,
		"clEnqueueMarkerWithWaitList":  &api.marker,
		"clEnqueueBarrierWithWaitList": &api.barrier,
		"clCreateProgramWithSource":    &api.programWithSource,
		"clCreateProgramWithBinary":    &api.programWithBinary,
		"clBuildProgram":               &api.buildProgram,
		"clReleaseProgram":             &api.releaseProgram,
		"clGetProgramInfo":             &api.getProgramInfo,
		"clGetProgramBuildInfo":        &api.getBuildInfo,
		"clCreateKernel":               &api.createKernel,
		"clReleaseKernel":              &api.releaseKernel,
		"clSetKernelArg":               &api.setKernelArg,
		"clGetKernelInfo":              &api.getKernelInfo,
		"clGetKernelArgInfo":           &api.getArgInfo,
		"clGetKernelWorkGroupInfo":     &api.getGroupInfo,
		"clWaitForEvents":              &api.waitForEvents,
		"clGetEventInfo":               &api.getEventInfo,
		"clRetainEvent":                &api.retainEvent,
		"clReleaseEvent":               &api.releaseEvent,
		"clSetEventCallback":           &api.setEventCallback,
		"clCreateUserEvent":            &api.createUserEvent,
		"clSetUserEventStatus":         &api.setUserEventStatus,
	}
}

// call calls a function that returns a status and takes no Go memory.
func call(p *dl.Proc, args ...uintptr) error { return status(p, dl.Call(p, args...)) }

// create calls a function that returns a handle, and whose last argument, added
// here, is where it stores its status.
func create[H ~uintptr](f *dl.Frame, p *dl.Proc, args ...uintptr) (H, error) {
	const result = len(f.Words) - 1
	handle := f.Call(p, append(args, f.Word(result))...)
	if err := status(p, f.Words[result]); err != nil {
		return 0, err
	}
	if handle == 0 {
		return 0, failure(p, outOfResources)
	}
	return H(handle), nil
}

// number asks a clGet*Info function for a value of size bytes, at most a word.
// The arguments are those before the size.
func number(p *dl.Proc, size uintptr, args ...uintptr) (uint64, error) {
	f := dl.NewFrame()
	defer f.Free()
	var all [6]uintptr
	err := status(p, f.Call(p, append(append(all[:0], args...), size, f.Word(0), 0)...))
	return uint64(f.Words[0]), err
}

// list asks a clGet*Info function for a value of any length, in two calls.
func list[T byte | uintptr](p *dl.Proc, elem uintptr, args ...uintptr) ([]T, error) {
	f := dl.NewFrame()
	defer f.Free()
	if err := status(p, f.Call(p, append(args, 0, 0, f.Word(0))...)); err != nil || f.Words[0] < elem {
		return nil, err
	}
	values := make([]T, f.Words[0]/elem)
	return values, status(p, f.Call(p, append(args, uintptr(len(values))*elem, dl.Slice(f, values), 0)...))
}

func text(p *dl.Proc, args ...uintptr) (string, error) {
	b, err := list[byte](p, 1, args...)
	return dl.GoString(b), err
}
