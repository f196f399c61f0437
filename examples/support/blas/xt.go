package blas

import (
	"errors"
	"fmt"
	"runtime"

	"github.com/residency/residency/device"
)

// Xt is cuBLASXt on the first CUDA device: NVIDIA's own product of matrices in host memory,
// as a baseline. It uses TF32 only if NVIDIA_TF32_OVERRIDE was 1 when cuBLAS was loaded.
type Xt struct {
	lib *cublas
	id  uintptr
}

// NewXt returns an Xt that moves blocks of the given side. It locks the goroutine to its
// thread until Close, as the CUDA runtime keeps a current device for each thread.
func NewXt(block int) (*Xt, error) {
	l, err := loadCuBLAS()
	if err != nil {
		return nil, err
	}
	runtime.LockOSThread()
	x := &Xt{lib: l}
	if err := l.check("cublasXtCreate", l.xtCreate(&x.id)); err != nil {
		runtime.UnlockOSThread()
		return nil, err
	}
	if err = l.check("cublasXtDeviceSelect", l.xtSelect(x.id, 1, new(int32))); err == nil {
		err = l.check("cublasXtSetBlockDim", l.xtSetBlock(x.id, int32(block)))
	}
	if err != nil {
		return nil, errors.Join(err, x.Close())
	}
	return x, nil
}

// Multiply sets c to a×b for row-major n×n matrices, and waits for that.
func (x *Xt) Multiply(c, a, b []float32, n int) error {
	if n < 1 || min(len(a), len(b), len(c))/n < n {
		return fmt.Errorf("%w: the slices are not matrices of %d×%d", device.ErrInvalid, n, n)
	}
	side, alpha, beta := uintptr(n), float32(1), float32(0)
	return x.lib.check("cublasXtSgemm", x.lib.xtSgemm(x.id, opN, opN, side, side, side, &alpha, &b[0], side, &a[0], side, &beta, &c[0], side))
}

// Close releases x. Call it once, on the goroutine that made x.
func (x *Xt) Close() error {
	defer runtime.UnlockOSThread()
	return x.lib.check("cublasXtDestroy", x.lib.xtDestroy(x.id))
}
