package fuzz

import (
	"fmt"
	"slices"

	"github.com/residency/residency/tracker"
)

type mode int

const (
	read mode = iota
	readWrite
	write
)

func (m mode) String() string { return [...]string{"Read", "ReadWrite", "Write"}[m] }
func (m mode) reads() bool    { return m != write }
func (m mode) writes() bool   { return m != read }

// An access is a tracker.Access, with the bytes that the model takes it to name.
type access struct {
	mode
	a      tracker.Access
	m      *memory
	b      *buffer
	dims   []dim
	at     []int
	lo, hi int  // the bounds of at
	isView bool // or it is of rows
	width  int  // of its rows by index, or zero
	options
	text string
}

type options struct{ async, unaligned, packed bool }

func (a *access) String() string { return a.text }

// with sets the options of a new access.
func (a *access) with(o options) *access {
	if a.async = o.async; a.async {
		a.a, a.text = a.a.Async(), a.text+".Async()"
	}
	if a.unaligned = o.unaligned; a.unaligned {
		a.a, a.text = a.a.Unaligned(), a.text+".Unaligned()"
	}
	if a.packed = o.packed; a.packed {
		a.a, a.text = a.a.Packed(), a.text+".Packed()"
	}
	return a
}

func chooseOptions(c chooser) options { return options{c.oneIn(3), c.oneIn(3), c.oneIn(2)} }

func plain(m *memory, b *buffer, how mode, lo, hi int) *access {
	return &access{
		mode: how, m: m, b: b, dims: []dim{{hi - lo, 1}}, at: between(lo, hi), lo: lo, hi: hi,
		a:    [...]func(int, int) tracker.Access{b.Read, b.ReadWrite, b.Write}[how](lo, hi),
		text: fmt.Sprintf("m%d:b%d.%v(%d,%d)", m.index, b.ID(), how, lo, hi),
	}
}

func (b *buffer) view(origin int, dims []dim) tracker.View {
	theirs := make([]tracker.Dim, len(dims))
	for i, d := range dims {
		theirs[i] = tracker.Dim{Count: d.count, Stride: d.stride}
	}
	return b.View(origin, theirs...)
}

// viewed is an access to v, which the model takes to have that origin and those dims.
func viewed(m *memory, b *buffer, how mode, v tracker.View, origin int, dims []dim) *access {
	a := &access{
		mode: how, m: m, b: b, dims: dims, at: expand(origin, dims), isView: true,
		a:    [...]tracker.Access{v.Read(), v.ReadWrite(), v.Write()}[how],
		text: fmt.Sprintf("m%d:b%d.View(%d,%v).%v()", m.index, b.ID(), origin, dims, how),
	}
	if len(a.at) > 0 {
		a.lo, a.hi = slices.Min(a.at), slices.Max(a.at)+1
	}
	return a
}

// listed is an access to rows by index.
func listed(m *memory, b *buffer, how mode, width int, indexes []int32) *access {
	rows := b.Rows(width, indexes)
	a := &access{
		mode: how, m: m, b: b, dims: []dim{{len(indexes), width}}, isView: true, width: width,
		a:    [...]tracker.Access{rows.Read(), rows.ReadWrite(), rows.Write()}[how],
		text: fmt.Sprintf("m%d:b%d.Rows(%d,%v).%v()", m.index, b.ID(), width, indexes, how),
	}
	for _, row := range indexes {
		a.at = append(a.at, between(int(row)*width, int(row+1)*width)...)
	}
	if len(a.at) > 0 {
		a.lo, a.hi = slices.Min(a.at), slices.Max(a.at)+1
	}
	return a
}

// someRows is up to n rows, which repeat only in a read, or seldom.
func someRows(c chooser, m *memory, b *buffer, how mode, width, n int) *access {
	var indexes []int32
	for range min(n, b.Len()/width) {
		row := int32(c(b.Len() / width))
		if !how.writes() || !slices.Contains(indexes, row) || c.oneIn(64) {
			indexes = append(indexes, row)
		}
	}
	return listed(m, b, how, width, indexes)
}

// nothing is an empty range or view, anywhere up to the end of b.
func nothing(c chooser, m *memory, b *buffer, how mode) *access {
	at := c(b.Len() + 1)
	if c.oneIn(2) {
		dims := pick(c, []dim{{0, 1}}, []dim{{3, 16}, {0, 1}}, []dim{{0, -7}, {4, 1}})
		return viewed(m, b, how, b.view(at, dims), at, dims)
	}
	return plain(m, b, how, at, at)
}

func strided(c chooser, m *memory, b *buffer, how mode) *access {
	dims := make([]dim, 1+c(3))
	below, room := 0, b.Len()-1
	for i := range dims {
		stride := pick(c, 1, 32, 16, 64, 2, 3, 7, 50, 128, 0)
		count := min(1+c(12), 1+room/max(stride, 1))
		room -= (count - 1) * stride
		if c.oneIn(4) {
			below, stride = below+(count-1)*stride, -stride
		}
		dims[i] = dim{count, stride}
	}
	origin := below + c(room+1)&^pick(c, 15, 0)
	v := b.view(origin, dims)
	if c.oneIn(4) {
		i := c(len(dims))
		lo := c(dims[i].count)
		hi := dims[i].count - c(dims[i].count-lo+1)
		v = v.Crop(i, lo, hi)
		origin, dims[i].count = origin+lo*dims[i].stride, hi-lo
	}
	return viewed(m, b, how, v, origin, dims)
}

func chooseAccess(c chooser, m *memory, b *buffer) *access {
	how := mode(c(3))
	if b.readOnly && !c.oneIn(8) {
		how = read
	}
	switch {
	case c.oneIn(3):
		return strided(c, m, b, how).with(chooseOptions(c))
	case c.oneIn(4):
		return someRows(c, m, b, how, pick(c, 16, 16, 16, 5), c(pick(c, 4, 30))).with(chooseOptions(c))
	case c.oneIn(16):
		return nothing(c, m, b, how).with(chooseOptions(c))
	}
	lo, hi := c.span(b.Len())
	return plain(m, b, how, lo, hi).with(chooseOptions(c))
}

// extent is the number of bytes from the lowest to the highest.
func (a *access) extent() int64 { return int64(a.hi - a.lo) }

func (a *access) selfOverlaps() bool {
	return a.isView && a.writes() && len(distinct(a.at)) < len(a.at)
}

// clashes reports whether a and o share a byte that either writes.
func (a *access) clashes(o *access) bool {
	return a.b == o.b && a.lo < o.hi && o.lo < a.hi && (a.writes() || o.writes()) && meet(a.at, o.at)
}

func (a *access) sharesTable(o *access) bool { return a.width > 0 && a.width == o.width && a.b == o.b }
