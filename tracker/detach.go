package tracker

import (
	"context"
	"errors"
	"maps"

	"github.com/residency/residency/region"
)

// Detach removes the device from its tracker, after writing back what only it
// has, and frees everything on it. It does not close the device. Leases, holds and
// errors are as for Buffer.Unregister.
func (m *Memory) Detach(ctx context.Context) error {
	if m == nil || !m.isDevice() {
		return m.checkDevice(ctx)
	}
	if err := checkContext(ctx); err != nil {
		return err
	}
	if m.life.ended.Load() {
		return m.open()
	}
	m.life.teardowns.Add(1)
	m.checkLost()
	if err := m.empty(ctx); err != nil {
		m.t.failTeardown(&m.life)
		return err
	}
	m.end(ctx)
	if lost := m.dropped.Load(); lost != nil {
		return lost
	}
	return nil
}

// empty drains m, unpins its buffers and evicts its replicas.
func (m *Memory) empty(ctx context.Context) error {
	states, err := m.t.drain(ctx, m, []*Memory{m})
	if err != nil {
		return err
	}
	for _, st := range states {
		if err := st.unpin(ctx, m); err != nil { // before evicting: it can time out, and a lost pin costs only speed
			return err
		}
	}
	if err := m.hostLink.Unpin(ctx); err != nil {
		return &WaitError{For: "copies of what " + quote(m.name) + " has pinned", Err: err}
	}
	// Nothing relies on m any more, so this waits or fails only if another device
	// has just been lost.
	for _, r := range m.allReplicas() {
		if err := r.evict(context.WithoutCancel(ctx), eviction{wait: true, force: true}); err != nil {
			return err
		}
	}
	return nil
}

// end closes an empty memory.
func (m *Memory) end(ctx context.Context) {
	t := m.t
	if err := errors.Join(m.link.Close(), m.pool.Close(context.WithoutCancel(ctx))); err != nil {
		t.log.Warn("releasing a device's resources failed", "memory", m.name, "error", err)
	}
	m.member.end()
	m.refundStaging()
	t.mu.Lock()
	defer t.mu.Unlock()
	all := maps.Clone(*t.memories.Load())
	delete(all, m.serial)
	for _, o := range all {
		o.peers.Delete(m.serial)
	}
	t.memories.Store(&all)
	t.detached.Set(region.Range{Lo: int64(m.serial), Hi: int64(m.serial) + 1}, struct{}{})
	m.life.ended.Store(true)
	t.teardownEnded.Fire()
}
