package transfer

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
)

func TestCallThatCanBeStoppedIsAsFast(t *testing.T) {
	const n, size = 512, 64 << 10
	synctest.Test(t, func(t *testing.T) {
		link := sim.Link{Latency: 5 * time.Microsecond, Bandwidth: 25e9}
		r := newRig(t, sim.New(sim.Config{Timing: &sim.Timing{Upload: link}}), 0, true)
		mem, host := r.alloc(make([]byte, n*size)), Host{Bytes: make([]byte, size)}
		var parts []Part
		for i := range int64(n) {
			parts = append(parts, Part{Mem: mem, Host: host, Rect: Rect{Dst: i * size, Width: size, Rows: 1}})
		}
		measure := func(ctx context.Context) (time.Duration, int64) {
			began, calls := time.Now(), r.sim.Counters().Calls
			testdev.OK(t, r.Upload(ctx, parts, 0))
			return time.Since(began), r.sim.Counters().Calls - calls
		}
		least, fewest := measure(context.Background())
		if took, calls := measure(t.Context()); took > least || calls > fewest+16 {
			t.Errorf("%v and %d calls, against %v and %d", took, calls, least, fewest)
		}
	})
}
