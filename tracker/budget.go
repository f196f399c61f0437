package tracker

import (
	"context"
	"errors"
	"fmt"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/pool"
)

// SetBudget changes the budget. Lowering it evicts, and waits for leases as long
// as ctx lasts. After an error the old budget stands.
func (m *Memory) SetBudget(ctx context.Context, bytes int64) error {
	if err := m.check(ctx); err != nil {
		return err
	}
	if m.member != nil {
		return fail(ErrInvalid, "the budget of %q is shared with other processes", m)
	}
	if bytes <= 0 || bytes > m.info.Capacity {
		return fail(ErrInvalid, "budget of %d B for %q, which has %d B", bytes, m, m.info.Capacity)
	}
	defer m.queue.WakeAll()
	if bytes >= m.pool.Budget() && m.pool.SetBudget(noWait, bytes) == nil {
		return nil // a raise must not wait behind the requests that it would make room for
	}
	if m.link.Reserved() > bytes/stagingShare {
		if err := m.shedStaging(ctx); err != nil {
			return err
		}
	}
	var refusal error
	err := m.withRoom(&request{t: m.t, ctx: ctx}, alloc.Demand{Limit: bytes}, func(alloc.Request) error {
		if _, room := m.pool.Room(m.reserved.Load() + m.pool.Budget() - bytes); room < 0 {
			refusal = fail(ErrOutOfMemory, "a budget of %d B for %q, where %d B are held or locked", bytes, m, m.fixed())
			return nil
		}
		return m.pool.Lower(ctx, bytes)
	})
	return errors.Join(err, refusal)
}

// Trim gives the driver back the memory that is cached for reuse, and the
// staging. It evicts nothing.
func (m *Memory) Trim(ctx context.Context) error {
	if err := m.check(ctx); err != nil {
		return err
	}
	err := m.link.Shed(ctx)
	if err == nil {
		err = m.pool.Trim(ctx)
	}
	if cutShort(ctx, err) {
		return &WaitError{For: "the commands that use freed memory of " + quote(m.name), Err: ctx.Err()}
	} else if err != nil {
		return fmt.Errorf("tracker: trimming %q: %w", m.name, err)
	}
	return nil
}

// Alloc takes scratch memory under m's budget, evicting and waiting as an acquire
// does. The tracker does not follow its contents. It counts as locked until it is
// freed, and Detach and Close wait for that.
func (m *Memory) Alloc(ctx context.Context, size int64) (block pool.Block, err error) {
	if err := m.checkDevice(ctx); err != nil {
		return block, err
	}
	if size <= 0 {
		return block, fail(ErrInvalid, "a block of %d B", size)
	}
	if size > m.info.MaxAlloc {
		return block, m.outOfMemory(size, nil)
	}
	req := alloc.Request{Size: size, Placement: alloc.Lasting, Fixed: true, Freed: func() { _ = m.countBlock(-1) }}
	err = m.withRoom(&request{t: m.t, ctx: ctx}, alloc.Demand{Block: req}, func(req alloc.Request) error {
		b, err := m.pool.Alloc(ctx, &req)
		if err != nil {
			return err
		}
		if err := m.countBlock(1); err != nil {
			m.free(b)
			return err
		}
		block = pool.Block(b)
		return nil
	})
	return block, err
}

// countBlock adds n to the number of blocks from Alloc. It returns an error if m is no
// longer usable.
func (m *Memory) countBlock(n int) error {
	defer m.queue.WakeAll()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.blocks += n
	m.changes++
	m.blockFreed.Fire()
	return m.usable() // under mu, so that a teardown sees the block or it is refused
}

// reserve charges the budget for n bytes that the pool did not allocate, until refund. It
// evicts and waits as an acquire does.
func (m *Memory) reserve(ctx context.Context, n int64, try bool) error {
	defer m.queue.WakeAll() // some may never fit now
	return m.withRoom(&request{t: m.t, ctx: ctx, try: try}, alloc.Demand{Less: n}, func(alloc.Request) error {
		err := m.pool.Reserve(ctx, n)
		if err == nil {
			m.reserved.Add(n)
		}
		return err
	})
}

func (m *Memory) refund(n int64) {
	if n > 0 {
		m.beginChange()
		m.reserved.Add(-n)
		m.unreserve(n)
		m.endChange(nil, true)
	}
}

func (m *Memory) unreserve(n int64) {
	_ = m.pool.Unreserve(n) // fails only for more than was reserved
	m.roomGrew()
}

func (m *Memory) shedStaging(ctx context.Context) error {
	if err := m.link.Shed(ctx); err != nil {
		return &WaitError{For: "copies through the staging of " + quote(m.name), Err: err}
	}
	return nil
}

// Mirrored staging takes at most one part in stagingShare of a budget.
const stagingShare = 8

// stagingBudget charges a memory for the staging of a driver that mirrors it.
type stagingBudget struct{ m *Memory }

func (s stagingBudget) Limit() int64 { return s.m.pool.Budget() / stagingShare }

// Reserve implements transfer.Budget. It never waits, and refuses while any request waits
// for room.
func (s stagingBudget) Reserve(n int64) bool {
	m := s.m
	if !m.queue.Empty() {
		return false
	}
	m.beginChange()
	defer m.endChange(nil, false)
	err := m.pool.Reserve(noWait, n)
	if errors.Is(err, device.ErrOutOfMemory) {
		if !m.member.raise(n) {
			m.evictIdle(noWait, alloc.Demand{Less: n})
		}
		err = m.pool.Reserve(noWait, n)
	}
	m.member.split()
	return err == nil
}

func (s stagingBudget) Unreserve(n int64) { s.m.unreserve(n) }
