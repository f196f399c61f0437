package blas

import (
	"errors"
	"fmt"
	"sync"

	"github.com/residency/residency/cumem"
	"github.com/residency/residency/device"
)

// From cublas_api.h and library_types.h.
const (
	opN, opT        = 0, 1
	compute32F      = 68
	computeFastTF32 = 77
	defaultAlgo     = -1
)

var (
	dataTypes = [...]int32{Float32: 0, TF32: 0, Float16: 2, BFloat16: 14}

	cublasMeanings = map[int32]error{3: device.ErrOutOfMemory, 7: device.ErrInvalid, 8: errors.ErrUnsupported, 15: errors.ErrUnsupported}
)

// cublas is cuBLAS, 11.4.2 or later. Its functions return a status.
type cublas struct {
	statusName func(status int32) string
	create     func(handle *uintptr) int32
	destroy    func(handle uintptr) int32
	setStream  func(handle, stream uintptr) int32
	gemmEx     func(handle uintptr, opA, opB, m, n, k int32,
		alpha *float32, a uint64, aType, lda int32, b uint64, bType, ldb int32,
		beta *float32, c uint64, cType, ldc, compute, algo int32) int32

	xtCreate   func(handle *uintptr) int32
	xtDestroy  func(handle uintptr) int32
	xtSelect   func(handle uintptr, count int32, devices *int32) int32
	xtSetBlock func(handle uintptr, side int32) int32
	xtSgemm    func(handle uintptr, opA, opB int32, m, n, k uintptr,
		alpha, a *float32, lda uintptr, b *float32, ldb uintptr, beta, c *float32, ldc uintptr) int32
}

var loadCuBLAS = sync.OnceValues(func() (*cublas, error) {
	paths, err := cublasPaths()
	if err != nil {
		return nil, err
	}
	l := new(cublas)
	err = bind(paths, map[string]any{
		"cublasGetStatusName": &l.statusName, "cublasCreate_v2": &l.create, "cublasDestroy_v2": &l.destroy,
		"cublasSetStream_v2": &l.setStream, "cublasGemmEx": &l.gemmEx,
		"cublasXtCreate": &l.xtCreate, "cublasXtDestroy": &l.xtDestroy, "cublasXtDeviceSelect": &l.xtSelect,
		"cublasXtSetBlockDim": &l.xtSetBlock, "cublasXtSgemm": &l.xtSgemm,
	})
	if err != nil {
		return nil, fmt.Errorf("%w for cuBLAS: %w; install the CUDA toolkit, or set CUDA_HOME", device.ErrNoDriver, err)
	}
	return l, nil
})

func (l *cublas) check(call string, status int32) error {
	if status == 0 {
		return nil
	}
	return &device.CallError{Call: call, Code: int(status), Name: l.statusName(status), Err: cublasMeanings[status]}
}

// A handle serves one stream. It has that stream's workspace, which is outside any budget.
type handle struct {
	lib *cublas
	id  uintptr
}

func (l *cublas) newHandle(stream uintptr) (*handle, error) {
	h := &handle{lib: l}
	if err := l.check("cublasCreate", l.create(&h.id)); err != nil {
		return nil, err
	}
	if err := l.check("cublasSetStream", l.setStream(h.id, stream)); err != nil {
		return nil, errors.Join(err, h.Close())
	}
	return h, nil
}

func (h *handle) Close() error { return h.lib.check("cublasDestroy", h.lib.destroy(h.id)) }

func (l *cublas) gemm(describe func(*device.Call) Product) device.Native {
	return cumem.Func(func(call *cumem.Call) error {
		p, mem := describe(&call.Call), call.Data
		layouts, err := p.layouts(len(mem), func(i int) int64 { return mem[i].Size })
		if err != nil {
			return err
		}
		h, err := device.Keep(call.Kept, func() (*handle, error) { return l.newHandle(call.Stream) })
		if err != nil {
			return err
		}
		var opB, compute int32 = opN, compute32F
		if p.TransposeB {
			opB = opT
		}
		if p.Type == TF32 {
			compute = computeFastTF32
		}
		// cuBLAS is column-major, so it sees each matrix transposed, and computes Cᵀ = Bᵀ×Aᵀ.
		a, b, c, alpha, beta := layouts[argA], layouts[argB], layouts[argC], float32(1), p.beta()
		return l.check("cublasGemmEx", l.gemmEx(h.id, opB, opN, int32(p.N), int32(p.M), int32(p.K),
			&alpha, mem[argB].Pointer, dataTypes[b.elem], int32(b.pitch), mem[argA].Pointer, dataTypes[a.elem], int32(a.pitch),
			&beta, mem[argC].Pointer, dataTypes[c.elem], int32(c.pitch), compute, defaultAlgo))
	})
}
