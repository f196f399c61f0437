// Package gate is the atomic word through which leases enter and leave a grant.
//
// A hit enters by one compare-and-swap that also sees the gate open. The slow path
// shuts the gate in that same word before it looks at the leases. So either the hit
// sees the gate shut, or the slow path sees the hit.
//
// Shut, Open and SetLinked need the owner's lock. The rest can be called at any time.
package gate

import "sync/atomic"

// A Gate counts the leases of one grant. The zero Gate is shut.
type Gate struct{ word atomic.Uint64 }

// A Mode is a kind of lease, as the number that one adds to the word. A sum of modes
// stands for several leases.
type Mode uint64

// Readers share a gate. Only the accesses of one set share a write.
const (
	Read  Mode = 1
	Write Mode = 1 << 24
)

// The fields of the word.
const (
	readerLimit uint64 = 1 << 23
	readerMask  uint64 = 1<<24 - 1
	writerMask  uint64 = 1<<40 - uint64(Write)
	leaseMask          = readerMask | writerMask

	readOpen  uint64 = 1 << 40
	writeOpen uint64 = 1 << 41
	watched   uint64 = 1 << 42 // whoever leaves has to tell the owner
	linked    uint64 = 1 << 43 // whoever enters has to look at other gates too
	counted   uint64 = 1 << 44 // the owner knows that there is a count to collect

	countShift        = 45
	oneCount   uint64 = 1 << countShift
	countLimit uint64 = 1 << 63
	countMask         = ^(oneCount - 1)
)

// excludes returns the leases that one of mode m cannot join.
func (m Mode) excludes() uint64 {
	if m == Write {
		return leaseMask
	}
	return writerMask
}

func (m Mode) open() uint64 {
	if m == Write {
		return writeOpen
	}
	return readOpen
}

// A Rule is a mode, with what Hit needs worked out beforehand.
type Rule struct {
	mask, want uint64 // word&mask == want leaves nothing to do but add
	Mode       Mode
}

// Rule returns the rule for m.
func (m Mode) Rule() Rule {
	return Rule{m.open() | m.excludes() | linked | counted | countLimit | readerLimit, m.open() | counted, m}
}

// Hit makes one attempt to add a lease and count it. It fails in every unusual case,
// and then Enter may still succeed.
func (g *Gate) Hit(r *Rule) bool {
	w := g.word.Load()
	return w&r.mask == r.want && g.word.CompareAndSwap(w, w+uint64(r.Mode)+oneCount)
}

// Enter adds a lease, without counting it, if the gate is open for m and no lease is
// in the way but own. It also reports whether the gate was linked.
func (g *Gate) Enter(m, own Mode) (entered, isLinked bool) {
	for {
		w := g.word.Load()
		if w&m.open() == 0 || w&readerLimit != 0 || (w-uint64(own))&m.excludes() != 0 {
			return false, false
		}
		if g.word.CompareAndSwap(w, w+uint64(m)) {
			return true, w&linked != 0
		}
	}
}

// Add adds a lease, open or not. The caller has shut out all that conflict with it.
func (g *Gate) Add(m Mode) { g.word.Add(uint64(m)) }

// Leave takes a lease off, and reports whether the owner has to be told.
func (g *Gate) Leave(m Mode) bool { return g.word.Add(-uint64(m))&watched != 0 }

// Blocks reports whether a lease other than own is in the way of one of mode m.
// Unless the gate is shut, that can change at any moment.
func (g *Gate) Blocks(m, own Mode) bool { return (g.word.Load()-uint64(own))&m.excludes() != 0 }

// OpenFor reports whether hits of mode m may enter.
func (g *Gate) OpenFor(m Mode) bool { return g.word.Load()&m.open() != 0 }

// Strongest returns the strongest mode that the gate has a lease of or is open for,
// or zero.
func (g *Gate) Strongest() Mode {
	switch w := g.word.Load(); {
	case w&(writeOpen|writerMask) != 0:
		return Write
	case w&(readOpen|readerMask) != 0:
		return Read
	}
	return 0
}

// Shut stops the hits that conflict with a lease of mode m, and reports whether such
// a lease is held. From then on those can only leave, and Leave says to tell the owner.
func (g *Gate) Shut(m Mode) (blocked bool) {
	open := writeOpen
	if m == Write {
		open |= readOpen
	}
	for {
		w := g.word.Load()
		if n := w&^open | watched; n == w || g.word.CompareAndSwap(w, n) {
			return n&m.excludes() != 0
		}
	}
}

// Open lets reads enter, and writes too if m is Write. Unless keepWatching is set,
// Leave no longer says to tell the owner.
func (g *Gate) Open(m Mode, keepWatching bool) {
	for {
		w := g.word.Load()
		n := w | readOpen | m.open()
		if !keepWatching {
			n &^= watched
		}
		if n == w || g.word.CompareAndSwap(w, n) {
			return
		}
	}
}

// SetLinked sets what Enter reports. A linked gate takes no Hit.
func (g *Gate) SetLinked(on bool) {
	if on {
		g.word.Or(linked)
	} else {
		g.word.And(^linked)
	}
}

// Count counts one acquire. It reports whether that is the first since Collect, and
// returns earlier ones that no longer fit in the word.
func (g *Gate) Count() (first bool, overflow int64) {
	for {
		w := g.word.Load()
		var spilled uint64
		if w&countLimit != 0 {
			spilled = w & countMask
		}
		if g.word.CompareAndSwap(w, (w-spilled+oneCount)|counted) {
			return w&counted == 0, int64(spilled >> countShift)
		}
	}
}

// Counted reports whether there is a count to collect.
func (g *Gate) Counted() bool { return g.word.Load()&counted != 0 }

// Collect returns the count, and clears it.
func (g *Gate) Collect() int { return int(g.word.And(^(countMask | counted)) >> countShift) }
