package queue

import (
	"math"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/region"
)

// Bytes is the queue for the bytes of one buffer, whose lock guards it. A nil one is
// empty.
type Bytes struct{ reads, writes box.Index[*Entry] }

// An Entry is one access of a waiter.
type Entry struct {
	Waiter *Waiter
	Shape  region.Shape
	Write  bool
	Index  uint16 // tells the entries of one waiter apart
}

// Place implements box.Item.
func (e *Entry) Place() (region.Shape, uint64) { return e.Shape, e.Waiter.ticket<<16 | uint64(e.Index) }

// Len returns the number of entries.
func (b *Bytes) Len() int {
	if b == nil {
		return 0
	}
	return b.reads.Len() + b.writes.Len()
}

func (b *Bytes) indexOf(e *Entry) *box.Index[*Entry] {
	if e.Write {
		return &b.writes
	}
	return &b.reads
}

// Join adds e, whose waiter has a ticket.
func (b *Bytes) Join(e *Entry) { b.indexOf(e).Add(e) }

// Leave undoes Join.
func (b *Bytes) Leave(e *Entry) { b.indexOf(e).Remove(e) }

// Ahead returns the latest waiter before w that conflicts with an access, or nil.
// If each waits for that one alone, a departure wakes only those that may go on.
func (b *Bytes) Ahead(w *Waiter, s region.Shape, write bool) (latest *Waiter) {
	if b == nil {
		return nil
	}
	before := uint64(math.MaxUint64)
	if w.ticket != 0 {
		before = w.ticket << 16
	}
	if e := b.writes.Latest(s, before); e != nil {
		latest = e.Waiter
	}
	if write {
		if e := b.reads.Latest(s, before); e != nil && (latest == nil || latest.before(e.Waiter)) {
			latest = e.Waiter
		}
	}
	return latest
}

// WakeAll wakes every waiter.
func (b *Bytes) WakeAll() {
	if b == nil {
		return
	}
	for _, index := range []*box.Index[*Entry]{&b.reads, &b.writes} {
		for e := range index.All() {
			e.Waiter.Wake()
		}
	}
}
