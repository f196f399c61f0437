package tracker_test

import (
	"testing"
	"time"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/evict"
	"github.com/residency/residency/tracker"
)

func TestManyLongKernelsDoNotHoldUpAnAcquireThatHasAnIdleVictim(t *testing.T) {
	const n = 40
	inPipeline(t, time.Second, 0, (n+1)*pipeUnit, func(p *pipeline) {
		bufs, _ := p.buffers(n+1, pipeUnit)
		for _, b := range bufs[:n] {
			p.use(b, false, false)
			p.ok(p.m.Hint(b.Read(0, pipeUnit), 1000))
		}
		p.touch(p.m, bufs[n].Read(0, pipeUnit))
		p.ok(p.m.Hint(bufs[n].Read(0, pipeUnit), 1))
		began := time.Now()
		p.touch(p.m, p.register(pipeUnit).Read(0, pipeUnit))
		if took := time.Since(began); took > 200*time.Millisecond {
			t.Errorf("took %v", took)
		}
	})
}

func TestACrowdOfLeasedReplicasGoesFirstAgainOnceItIsReleased(t *testing.T) {
	const n, spare = 200, 4
	w := simWorldOf(t, 1, sim.Config{Align: 32}, tracker.Budget((n+spare)*kib), tracker.Policy(evict.NewLRU()))
	m := w.d[0]
	var crowd tracker.Leases
	for range n {
		crowd = append(crowd, w.acquire(m, w.register(kib).Read(0, kib)))
	}
	loop := make([]*buffer, n/2)
	for i := range loop {
		loop[i] = w.register(kib)
	}
	pass := func() (misses int64) {
		before := m.Stats().Misses
		for _, b := range loop {
			w.touch(m, b.Read(0, kib))
		}
		return m.Stats().Misses - before
	}
	pass()
	crowd.Release()
	pass()
	if misses := pass(); misses != 0 {
		t.Errorf("%d misses in a loop of half the budget", misses)
	}
}
