package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/event"
	"github.com/residency/residency/internal/engine/fault"
)

// A teardown is an Unregister, a Detach or a Close. It first refuses new acquires, waits for leases
// and writes back. That destroys nothing, so after a timeout or a failure everything becomes usable
// again. Only then does it end holds and free memory. Teardowns that overlap in time share the
// work, and each returns the result.

// drain waits until nothing uses the buffer in m, or in any memory if m is nil. Then it
// writes back the bytes that freeing those replicas would lose.
func drain(ctx context.Context, st *coherence.State, m *coherence.Memory) error {
	t := trackerOf(st.Buffer())
	// One with no deadline would otherwise hang in silence.
	for _, lease := range t.debug.held(func(g *coherence.Grant) bool {
		return g.Replica().State() == st && (m == nil || g.Replica().Memory() == m)
	}) {
		t.domain.Log.Warn("a teardown waits for a lease that has not been released", slog.String("lease", lease))
	}
	scope := st.Scope(m)
	for _, r := range scope {
		if err := outlast(ctx, r.Busy); err != nil {
			return err
		}
	}
	switch {
	case len(scope) == 0 || m == nil && st.Buffer().Owned || st.Buffer().Guard != nil: // its leases have saved what they wrote
		return nil
	case m == nil:
		return saveAndSync(ctx, st, st.Unsaved(nil)[0])
	}
	return fetch(ctx, st.Unsaved(m), new(event.Stall))
}

// drainAll drains every buffer for the end of m, or of the whole tracker if m is nil, and waits until
// the blocks from Alloc on memories are freed. It destroys nothing, and returns every failure. The
// buffers that are in use go last, so that a lease which never ends keeps no other from being saved.
func (t *Tracker) drainAll(ctx context.Context, m *coherence.Memory, memories []*Memory) error {
	var idle, inUse []*coherence.State
	for _, b := range t.Buffers() {
		st := b.Used()
		if st == nil {
			continue
		}
		st.StopHits(m)
		if st.InUse(m) {
			inUse = append(inUse, st)
		} else {
			idle = append(idle, st)
		}
	}
	for _, m := range slices.Concat(memories, []*Memory{t.host}) {
		m.mem.Room.WakeAll()
	}
	var failures []error
	for _, st := range append(idle, inUse...) {
		if err := drain(ctx, st, m); err != nil {
			failures = append(failures, err)
			if ctx.Err() != nil {
				break
			}
		}
	}
	for i := 0; i < len(memories) && failures == nil; i++ {
		if err := memories[i].mem.Room.AwaitLent(ctx); err != nil {
			return &fault.WaitError{For: fmt.Sprintf("blocks from Alloc on %q", memories[i].mem.Name), Err: err}
		}
	}
	return errors.Join(failures...)
}

// endTeardown ends a teardown of l, for good unless it has failed.
func (t *Tracker) endTeardown(l *coherence.Lifetime, failed bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if failed {
		l.Fail()
		t.failedTeardowns++
	} else {
		l.End()
	}
	t.teardownEnded.Fire()
}

// Close ends every buffer and memory.
func (t *Tracker) Close(ctx context.Context) error {
	if t.Host() == nil {
		return t.check()
	}
	life := &t.domain.Life
	if err := fault.CheckContext(ctx); err != nil || life.Ended() {
		return err
	}
	place, err := t.followCall(ctx, Call{All: true, Saves: true})
	if err != nil {
		return err
	}
	defer place.end(false)
	t.mu.Lock()
	life.Begin()
	t.mu.Unlock()
	memories := t.Memories()
	if err := t.drainAll(ctx, nil, memories); err != nil {
		t.endTeardown(life, true)
		return err
	}
	losses := []error{place.unwritten}
	for _, b := range t.Buffers() {
		if !t.endUnused(b) && b.Used() != nil {
			b.Used().Life.Begin()
			losses = append(losses, t.endBuffer(ctx, b.Used()))
		}
	}
	for _, m := range memories {
		m.mem.Life.Begin()
		m.end(ctx)
	}
	t.settler.stop()
	t.jobs.Wait()
	t.closeHost(ctx)
	t.endTeardown(life, false)
	return errors.Join(losses...)
}
