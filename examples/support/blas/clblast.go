package blas

import (
	"errors"
	"fmt"
	"math"
	"sync"

	"github.com/residency/residency/clmem"
	"github.com/residency/residency/device"
)

// From clblast_c.h.
const (
	rowMajor                  = 101
	transposeNo, transposeYes = 111, 112
	tempBufferAllocFailure    = -4
)

// clblast is CLBlast. It has no handle. It compiles its kernels at their first use in each
// context, and keeps them, and so that context, until the process ends.
type clblast struct {
	// mu is held during every call. CLBlast 1.5.3 is not thread-safe, even across queues and devices.
	mu    sync.Mutex
	sgemm func(layout, opA, opB int32, m, n, k uintptr,
		alpha float32, a, aOffset, lda, b, bOffset, ldb uintptr,
		beta float32, c, cOffset, ldc uintptr, queue, event *uintptr) int32
}

var loadCLBlast = sync.OnceValues(func() (*clblast, error) {
	l := new(clblast)
	err := bind([]string{"libclblast.so.1", "libclblast.dylib", "clblast.dll"}, map[string]any{"CLBlastSgemm": &l.sgemm})
	if err != nil {
		return nil, fmt.Errorf("%w for CLBlast: %w; install it, on Debian as libclblast-dev", device.ErrNoDriver, err)
	}
	return l, nil
})

func (l *clblast) gemm(describe func(*device.Call) Product) device.Native {
	return clmem.Func(func(call *clmem.Call) error {
		p, mem := describe(&call.Call), call.Data
		layouts, err := p.layouts(len(mem), func(i int) int64 { return mem[i].Size })
		if err != nil {
			return err
		}
		if p.Type > TF32 {
			return fmt.Errorf("%w: CLBlast cannot sum 16-bit products in float32", errors.ErrUnsupported)
		}
		var offsets [3]uintptr // in elements
		for i, m := range layouts {
			if mem[i].Offset/4+m.span() > math.MaxInt32 {
				return fmt.Errorf("%w: argument %d ends past element 2^31 of its buffer, and CLBlast counts in an int", errors.ErrUnsupported, i)
			}
			offsets[i] = uintptr(mem[i].Offset / 4)
		}
		opB, queue := int32(transposeNo), call.Queue
		if p.TransposeB {
			opB = transposeYes
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		return clblastError("CLBlastSgemm", l.sgemm(rowMajor, transposeNo, opB, uintptr(p.M), uintptr(p.N), uintptr(p.K),
			1, mem[argA].Buffer, offsets[argA], uintptr(layouts[argA].pitch), mem[argB].Buffer, offsets[argB], uintptr(layouts[argB].pitch),
			p.beta(), mem[argC].Buffer, offsets[argC], uintptr(layouts[argC].pitch), &queue, nil))
	})
}

func clblastError(call string, status int32) error {
	switch status {
	case 0:
		return nil
	case tempBufferAllocFailure:
		return &device.CallError{Call: call, Code: int(status), Name: "CLBlastTempBufferAllocFailure", Err: device.ErrOutOfMemory}
	}
	return &device.CallError{Call: call, Code: int(status), Name: "a CLBlastStatusCode"}
}
