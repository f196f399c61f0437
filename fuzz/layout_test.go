package fuzz

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/residency/residency/tracker"
)

// checkLayout checks what l says about where the bytes of a lie. A packed view may
// keep its gaps if it is in a held range, or shares an allocation with a write.
func checkLayout(a *access, l *tracker.Lease, mayKeepGaps bool) error {
	if len(l.Strides()) != len(a.dims) {
		return fmt.Errorf("its strides are %v", l.Strides())
	}
	if len(a.at) == 0 {
		if l.Size() != 0 || l.Mem() != nil {
			return fmt.Errorf("it is empty, but has %d B of %v", l.Size(), l.Mem())
		}
		return nil
	}
	at := offsets(l, a)
	laid := distinct(at)
	switch packed := a.packed && a.m.index > 0; {
	case a.width > 0 && (len(at) != len(a.at) || int64(laid[len(laid)-1]) >= l.Size() || len(laid) != len(distinct(a.at))):
		return fmt.Errorf("slots %v of %v B do not lie apart within its size of %d B", l.Slots(), l.Strides(), l.Size())
	case a.width > 0 && a.m.index > 0:
		return checkArg(a, l, laid)
	case a.width > 0:
		return nil
	case laid[0] != 0 || int64(laid[len(laid)-1]) != l.Size()-1:
		return fmt.Errorf("origin %d and strides %v do not span its size of %d B", l.Origin(), l.Strides(), l.Size())
	case len(laid) != len(distinct(a.at)):
		return fmt.Errorf("strides %v give it %d distinct bytes", l.Strides(), len(laid))
	case !packed && !slices.EqualFunc(at, a.at, func(offset, i int) bool { return offset == i-a.lo }):
		return fmt.Errorf("it is not packed, but has strides %v", l.Strides())
	case packed && !a.unaligned && !mayKeepGaps && nests(a.dims) && int64(len(laid)) != l.Size():
		return fmt.Errorf("it is packed, but has strides %v", l.Strides())
	case a.m.index == 0:
		return nil
	}
	return checkArg(a, l, laid)
}

// checkArg checks that a kernel is given the bytes at laid, and claims no others.
func checkArg(a *access, l *tracker.Lease, laid []int) error {
	arg, align := l.Arg(), a.m.dev.Info().Align
	skew := l.Offset() - arg.Offset
	if arg.Offset%align != 0 || skew < 0 || skew > 0 && !a.unaligned || arg.Size != skew+l.Size() || arg.Offset+arg.Size > l.Mem().Size() {
		return fmt.Errorf("it lies at %d+%d of %d B, and its argument at %d+%d", l.Offset(), l.Size(), l.Mem().Size(), arg.Offset, arg.Size)
	}
	var used []int
	for r := range arg.Used.Runs() {
		used = append(used, between(int(r.Lo-skew), int(r.Hi-skew))...)
	}
	if used == nil {
		used = between(int(-skew), int(l.Size()))
	}
	if !slices.Equal(used, laid) {
		return fmt.Errorf("its argument uses %v of %d B, with a skew of %d and strides %v", arg.Used, arg.Size, skew, l.Strides())
	}
	return nil
}

// nests reports whether each dimension steps over all those with smaller strides.
func nests(dims []dim) bool {
	step := func(d dim) int { return max(d.stride, -d.stride) }
	extent := 1
	for _, d := range slices.SortedFunc(slices.Values(dims), func(a, b dim) int { return cmp.Compare(step(a), step(b)) }) {
		if d.count > 1 && d.stride != 0 && step(d) < extent {
			return false
		}
		extent += (d.count - 1) * step(d)
	}
	return true
}
