package engine

import (
	"context"
	"errors"
	"fmt"
	"maps"

	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/region"
)

// Detach ends a device's memory.
func (m *Memory) Detach(ctx context.Context) error {
	if m == nil || !m.mem.IsDevice() {
		return m.checkDevice(ctx)
	}
	if err := fault.CheckContext(ctx); err != nil {
		return err
	}
	if m.mem.Life.Ended() {
		return m.mem.Open()
	}
	m.mem.Life.Begin()
	m.mem.CheckLost()
	if err := m.empty(ctx); err != nil {
		m.t.endTeardown(&m.mem.Life, true)
		return err
	}
	m.end(ctx)
	return m.mem.Dropped()
}

// empty drains m, unpins its buffers and evicts its replicas.
func (m *Memory) empty(ctx context.Context) error {
	if homes := m.mem.Homes(); homes != nil {
		return fault.New(fault.ErrBusy, "%q is the home of buffer %q, which has to be unregistered first", m.mem.Name, homes[0].Owner())
	}
	if err := m.t.drainAll(ctx, &m.mem, []*Memory{m}); err != nil {
		return err
	}
	for _, b := range m.t.Buffers() {
		if b.Used() == nil {
			continue
		}
		if err := m.unpin(ctx, b.Used()); err != nil { // before evicting: it can time out, and a lost pin costs only speed
			return err
		}
	}
	if err := m.mem.Pins.Unpin(ctx); err != nil {
		return &fault.WaitError{For: fmt.Sprintf("copies of what %q has pinned", m.mem.Name), Err: err}
	}
	// Nothing relies on m any more, so this waits or fails only if another device
	// has just been lost.
	for _, r := range m.mem.Replicas() {
		if err := evictOne(context.WithoutCancel(ctx), coherence.Eviction{Replica: r, Reason: coherence.ToUnhold}); err != nil {
			return err
		}
	}
	return nil
}

// release closes the link and the pool of an empty memory.
func (m *Memory) release(ctx context.Context) (err error) {
	m.released.Do(func() { err = errors.Join(m.mem.Link.Close(), m.mem.Room.Pool.Close(context.WithoutCancel(ctx))) })
	return err
}

// end closes an empty device's memory.
func (m *Memory) end(ctx context.Context) {
	t, serial := m.t, m.mem.Serial
	if err := m.release(ctx); err != nil {
		t.domain.Log.Warn("releasing a device's resources failed", "memory", m.mem.Name, "error", err)
	}
	m.mem.Room.Share().End()
	m.refundStaging()
	t.mu.Lock()
	all := maps.Clone(*t.memories.Load())
	delete(all, serial)
	for _, o := range all {
		o.mem.Peers.Delete(serial)
	}
	t.memories.Store(&all)
	t.detached.Set(region.Range{Lo: int64(serial), Hi: int64(serial) + 1}, struct{}{})
	t.mu.Unlock()
	t.endTeardown(&m.mem.Life, false)
}
