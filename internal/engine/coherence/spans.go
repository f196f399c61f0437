package coherence

import (
	"slices"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/internal/observe"
	"github.com/residency/residency/region"
)

// Spans describes b for package inspect, in no order. It returns at most limit spans, and whether
// those are all. It reports false if b has ended.
func (b *Buffer) Spans(limit int) (spans []observe.Span, complete, ok bool) {
	add := func(m *Memory, r region.Range, kind observe.SpanKind) bool {
		if len(spans) >= limit {
			return false
		}
		span := observe.Span{Bytes: r, Kind: kind}
		if m != nil {
			span.Memory = m.MemoryID
		}
		spans = append(spans, span)
		return true
	}
	switch st := b.st.Load(); {
	case st != nil && st.Life.Ended():
		return nil, false, false
	case st == nil:
		complete = limit >= 0 && (b.Owned || b.Count == 0 || add(b.Domain.Host, b.all(), observe.Valid))
	default:
		st.mu.Lock()
		defer st.mu.Unlock()
		complete = st.leaseSpansLocked(add) && st.validitySpansLocked(add) && st.replicaSpansLocked(add)
	}
	return spans, complete, true
}

// An addSpan adds a span to a list. It reports false once the list is full.
type addSpan func(*Memory, region.Range, observe.SpanKind) bool

func (st *State) leaseSpansLocked(add addSpan) bool {
	span := func(g *Grant, write bool) bool {
		if write {
			return add(g.mem, g.shape.Bounds(), observe.WriteLeased)
		}
		return add(g.mem, g.shape.Bounds(), observe.ReadLeased)
	}
	for g := range st.grants.All() {
		if g.leased() && !span(g, g.hasWriter()) {
			return false
		}
	}
	return st.pending == nil || !slices.ContainsFunc(st.pending.all.records, func(u *Record) bool {
		return !u.settled && !u.joined && !span(u.g, u.writes())
	})
}

func (st *State) validitySpansLocked(add addSpan) bool {
	complete := true
	st.valid.Each(st.home.shape, func(b box.Box, c validSet) bool {
		kind := observe.Dirty
		if c.Zero() || c.Has(&st.home) {
			kind = observe.Valid
		}
		for run := range b.Runs {
			complete = (c.Loss() == nil || add(nil, run, observe.Lost)) && !c.Any(func(r *Replica) bool { return !add(r.memory, run, kind) })
			if !complete {
				break
			}
		}
		return complete
	})
	return complete
}

func (st *State) replicaSpansLocked(add addSpan) bool {
	return !slices.ContainsFunc(st.replicasOnLocked(nil, st.home.shape), func(r *Replica) bool {
		return r.phase != planned && r.table == nil && !add(r.memory, r.shape.Bounds(), observe.Allocated)
	})
}
