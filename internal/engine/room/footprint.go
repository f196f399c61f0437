package room

import (
	"cmp"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/region"
)

// A footprint is what the blocks of some replicas keep from a demand: their bytes, and the chunks
// that they lie in. The zero value is empty.
type footprint struct {
	bytes, chunks int64
	places        map[Replica]place
	byChunk       map[device.Mem][]region.Range // in order
}

type place struct {
	chunk device.Mem
	cost  int64 // of the chunk
	region.Range
}

func byLo(a, b region.Range) int { return cmp.Compare(a.Lo, b.Lo) }

// add reports whether rep, which has a block of pool, is new to f.
func (f *footprint) add(rep Replica, b alloc.Block, pool *alloc.Pool) bool {
	if _, ok := f.places[rep]; ok {
		return false
	}
	if f.places == nil {
		f.places, f.byChunk = map[Replica]place{}, map[device.Mem][]region.Range{}
	}
	p := place{b.Mem(), pool.WholeUnits(b.Mem().Size()), region.Range{Lo: b.Offset(), Hi: b.Offset() + b.Cost()}}
	others := f.byChunk[p.chunk]
	if len(others) == 0 {
		f.chunks += p.cost
	}
	i, _ := slices.BinarySearchFunc(others, p.Range, byLo)
	f.places[rep], f.byChunk[p.chunk] = p, slices.Insert(others, i, p.Range)
	f.bytes += p.Len()
	return true
}

// remove reports whether f had rep.
func (f *footprint) remove(rep Replica) bool {
	p, ok := f.places[rep]
	if !ok {
		return false
	}
	delete(f.places, rep)
	f.bytes -= p.Len()
	all := f.byChunk[p.chunk]
	i, _ := slices.BinarySearchFunc(all, p.Range, byLo)
	if f.byChunk[p.chunk] = slices.Delete(all, i, i+1); len(all) == 1 {
		delete(f.byChunk, p.chunk)
		f.chunks -= p.cost
	}
	return true
}

// leavesGap reports whether one of f's chunks has n bytes in a row outside f.
func (f *footprint) leavesGap(n int64) bool {
	for chunk, blocks := range f.byChunk {
		var from int64
		for _, b := range blocks {
			if b.Lo-from >= n {
				return true
			}
			from = b.Hi
		}
		if chunk.Size()-from >= n {
			return true
		}
	}
	return false
}
