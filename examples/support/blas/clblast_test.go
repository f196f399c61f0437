package blas

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/residency/residency/clmem"
	"github.com/residency/residency/device"
)

func TestCallsOfCLBlastDoNotOverlap(t *testing.T) {
	var inside, overlaps atomic.Int32
	lib := &clblast{sgemm: func(_, _, _ int32, _, _, _ uintptr, _ float32, _, _, _, _, _, _ uintptr, _ float32, _, _, _ uintptr, _, _ *uintptr) int32 {
		if inside.Add(1) > 1 {
			overlaps.Add(1)
		}
		runtime.Gosched()
		inside.Add(-1)
		return 0
	}}
	var queues sync.WaitGroup
	for range 8 {
		gemm := lib.gemm(func(*device.Call) Product { return Product{M: 1, N: 1, K: 1} }).(clmem.Func)
		queues.Go(func() {
			for range 100 {
				if err := gemm(&clmem.Call{Data: []clmem.Data{{Size: 4}, {Size: 4}, {Size: 4}}}); err != nil {
					t.Error(err)
				}
			}
		})
	}
	if queues.Wait(); overlaps.Load() > 0 {
		t.Errorf("%d calls overlapped another", overlaps.Load())
	}
}
