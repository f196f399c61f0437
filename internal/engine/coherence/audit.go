package coherence

import (
	"bytes"
	"slices"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/region"
)

// This file is how debug mode finds stray writes on the host.

// A shadow is a copy of what a buffer's host bytes should be. It is guarded by st.mu. A
// nil one does nothing.
type shadow struct{ bytes []byte }

// of returns the host bytes and their shadow, which is zeros for an owned buffer.
func (s *shadow) of(b *Buffer) (host, want []byte) {
	if host = b.Bytes(); s == nil || host == nil {
		return nil, nil
	}
	if s.bytes == nil {
		s.bytes = make([]byte, len(host))
	}
	return host, s.bytes
}

// accept copies host bytes that a lease or a move has changed into the shadow.
func (s *shadow) accept(b *Buffer, changed region.Shape) {
	if host, want := s.of(b); host != nil {
		for r := range changed.Runs() {
			copy(want[r.Lo:r.Hi], host[r.Lo:r.Hi])
		}
	}
}

// auditLocked compares the host bytes of r with the shadow, and notes a difference as
// misuse. No lease or move may be writing them.
func (st *State) auditLocked(r region.Range) {
	host, want := st.shadow.of(st.buf)
	if host == nil || bytes.Equal(host[r.Lo:r.Hi], want[r.Lo:r.Hi]) {
		return
	}
	for r.Lo < r.Hi && host[r.Lo] == want[r.Lo] {
		r.Lo++
	}
	for r.Lo < r.Hi && host[r.Hi-1] == want[r.Hi-1] {
		r.Hi--
	}
	st.shadow.accept(st.buf, region.Contiguous(r))
	st.misusedLocked(&fault.MisuseError{Buffer: st.buf.String(), Memory: st.home.memory.Name, Range: r})
}

func (st *State) misusedLocked(e *fault.MisuseError) {
	if st.misuse == nil {
		st.rareLocked().misuse = e
	}
}

// Misused notes a stray write, unless one is still to be reported.
func (st *State) Misused(e *fault.MisuseError) {
	st.mu.Lock()
	defer st.mu.Unlock()
	st.misusedLocked(e)
}

// TakeMisuse audits s, on which no other lease can write. It returns the buffer's unreported
// misuse, if any, and forgets it. After the last audit, the shadow goes too.
func (st *State) TakeMisuse(s region.Shape, last bool) error {
	st.mu.Lock()
	defer st.mu.Unlock()
	writing := func(u *Record) bool { return !u.settled && u.writes() && u.g.shape.Overlaps(s) }
	if st.shadow != nil && (st.home.pending == nil || !slices.ContainsFunc(st.home.pending.records, writing)) {
		downloading := slices.ContainsFunc(slices.Collect(st.moves.All()), func(f *move) bool { return f.to.IsHost() })
		st.valid.Each(s, func(b box.Box, c validSet) bool {
			if !downloading || c.Has(&st.home) {
				for run := range b.Runs {
					st.auditLocked(run)
				}
			}
			return true
		})
	}
	if last {
		st.shadow = nil
	}
	e := st.misuse
	if e == nil {
		return nil
	}
	st.misuse = nil
	return e
}

// eachOnHostLocked calls visit for each run of host bytes that f writes, if the buffer has
// a shadow.
func (st *State) eachOnHostLocked(f *move, visit func(region.Range)) {
	for i := 0; st.shadow != nil && f.to.IsHost() && i < len(f.copies); i++ {
		for run := range f.copies[i].box.Runs {
			visit(run)
		}
	}
}

// Watched reports whether p is a read on a device that debug mode hashes at the start and the end
// of its lease.
func (p *Part) Watched() bool {
	return p.mem.Domain.Debug && p.q.Purpose == ForLease && p.mem.IsDevice() && !slices.ContainsFunc(p.group.parts, (*Part).writes)
}
