package deps

import (
	"iter"
	"maps"

	"github.com/residency/residency/internal/box"
	"github.com/residency/residency/region"
)

// An Index finds the reads and writes that conflict with an access. Unlike a Table it forgets
// nothing early and makes no joins, so its answers are exact, and cost a step for each item.
// The zero Index is empty.
type Index[T box.Item] struct{ buffers map[uint64]*readsAndWrites[T] }

type readsAndWrites[T box.Item] struct{ reads, writes box.Index[T] }

func (x *readsAndWrites[T]) of(write bool) *box.Index[T] {
	if write {
		return &x.writes
	}
	return &x.reads
}

// Empty reports whether x has no item.
func (x *Index[T]) Empty() bool { return len(x.buffers) == 0 }

// Add enters a read or a write of a buffer.
func (x *Index[T]) Add(buffer uint64, write bool, item T) {
	if x.buffers == nil {
		x.buffers = map[uint64]*readsAndWrites[T]{}
	}
	if x.buffers[buffer] == nil {
		x.buffers[buffer] = new(readsAndWrites[T])
	}
	x.buffers[buffer].of(write).Add(item)
}

// Remove undoes Add.
func (x *Index[T]) Remove(buffer uint64, write bool, item T) {
	b := x.buffers[buffer]
	b.of(write).Remove(item)
	if b.reads.Len()+b.writes.Len() == 0 {
		delete(x.buffers, buffer)
	}
}

// Buffers yields the buffers that have an item.
func (x *Index[T]) Buffers() iter.Seq[uint64] { return maps.Keys(x.buffers) }

// Conflicting yields the items that conflict with an access. The loop must not edit x.
func (x *Index[T]) Conflicting(buffer uint64, s region.Shape, write bool) iter.Seq[T] {
	return func(yield func(T) bool) {
		b := x.buffers[buffer]
		for _, writes := range [...]bool{true, false} {
			if b == nil || !writes && !write {
				return
			}
			for item := range b.of(writes).Overlapping(s) {
				if !yield(item) {
					return
				}
			}
		}
	}
}

// Latest returns the read, or the write, of the highest order below before that overlaps s.
// It returns the zero T if there is none.
func (x *Index[T]) Latest(buffer uint64, s region.Shape, write bool, before uint64) (item T) {
	if b := x.buffers[buffer]; b != nil {
		return b.of(write).Latest(s, before)
	}
	return item
}
