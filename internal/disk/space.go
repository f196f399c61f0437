package disk

import (
	"math"

	"github.com/residency/residency/region"
)

// pageSize is the unit in which systems cache a file. A write to part of a page that is not
// cached has to read the page first.
const pageSize = 4 << 10

var everything = region.Range{Hi: math.MaxInt64}

// A set is a set of bytes.
type set = region.Map[struct{}]

func newSet() *set { return region.NewMap(equal[struct{}]) }

// space is the free bytes of the spill file. It hands out the lowest first, so the file grows
// only when it is full. Parts of pages are kept apart, so that small buffers do not push
// large ones off the page boundaries.
type space struct {
	pages *set // whole pages
	parts *set // what is free of other pages
	free  int64
}

func newSpace(size int64) space {
	s := space{pages: newSet(), parts: newSet()}
	s.give(region.Range{Hi: size})
	return s
}

// take removes and returns up to n bytes that lie together. Some must be free.
func (s *space) take(n int64) region.Range {
	r, from := lowest(s.pages), s.pages
	if part := lowest(s.parts); r.Empty() || n < pageSize && !part.Empty() {
		r, from = part, s.parts
	}
	r.Hi = r.Lo + min(n, r.Len())
	from.Delete(r)
	if rest := (region.Range{Lo: r.Hi, Hi: roundUpToPage(r.Hi)}); from == s.pages && !rest.Empty() {
		s.pages.Delete(rest)
		s.parts.Set(rest, struct{}{})
	}
	s.free -= r.Len()
	return r
}

// give adds r, which is not empty, and returns the pages that have thereby become wholly free.
func (s *space) give(r region.Range) region.Range {
	s.free += r.Len()
	s.parts.Set(r, struct{}{})
	r, _, _ = s.parts.Get(r.Lo)
	whole := region.Range{Lo: roundUpToPage(r.Lo), Hi: r.Hi &^ (pageSize - 1)}
	if !whole.Empty() {
		s.parts.Delete(whole)
		s.pages.Set(whole, struct{}{})
	}
	return whole
}

func lowest(s *set) region.Range {
	for r := range s.Segments(everything) {
		return r
	}
	return region.Range{}
}

func roundUpToPage(n int64) int64 { return (n + pageSize - 1) &^ (pageSize - 1) }
