package validity

import (
	"slices"

	"github.com/residency/residency/region"
)

// A Replica is a place where bytes can be valid. Its zero value is none.
type Replica interface {
	comparable
	// Totals returns where a Map keeps the replica's totals.
	Totals() *Totals
}

// Totals are the bytes that a replica has valid, and of those the ones that could
// not be had without it.
type Totals struct {
	Valid, Sole int64
	known       *region.Map[struct{}] // some ranges that are valid in it; nil until that pays
}

// A Loss is why bytes are lost.
type Loss struct {
	Cause    error
	Accident bool // rather than the user's wish
}

// A Set says where some bytes are valid: in replicas, as zeros, or both. Otherwise
// they are lost. It is an immutable value, and allocates nothing for two replicas.
type Set[R Replica] struct {
	a, b R        // b only if a
	more *more[R] // replicas only if b
}

type more[R Replica] struct {
	replicas []R
	loss     *Loss
	zero     bool
}

// Only returns the set for bytes that are valid in r alone.
func Only[R Replica](r R) Set[R] { return Set[R]{a: r} }

// Zeros returns the set for bytes that were never written.
func Zeros[R Replica]() Set[R] { return Set[R]{more: &more[R]{zero: true}} }

// Lost returns the set for bytes that are valid nowhere.
func Lost[R Replica](why *Loss) Set[R] { return Set[R]{more: &more[R]{loss: why}} }

// Zero reports whether any replica can get the bytes by a fill with zeros.
func (s Set[R]) Zero() bool { return s.more != nil && s.more.zero }

// Loss returns why the bytes are lost, or nil.
func (s Set[R]) Loss() *Loss {
	if s.more == nil {
		return nil
	}
	return s.more.loss
}

func (s Set[R]) len() int {
	var none R
	switch {
	case s.a == none:
		return 0
	case s.b == none:
		return 1
	case s.more == nil:
		return 2
	}
	return 2 + len(s.more.replicas)
}

func (s Set[R]) at(i int) R {
	switch i {
	case 0:
		return s.a
	case 1:
		return s.b
	}
	return s.more.replicas[i-2]
}

// All yields the replicas.
func (s Set[R]) All(yield func(R) bool) {
	for i := 0; i < s.len() && yield(s.at(i)); {
		i++
	}
}

// Any reports whether a replica matches.
func (s Set[R]) Any(match func(R) bool) bool {
	var none R
	return s.a != none && match(s.a) || s.b != none && match(s.b) || s.more != nil && slices.ContainsFunc(s.more.replicas, match)
}

// Has reports whether the bytes are valid in r.
func (s Set[R]) Has(r R) bool {
	return s.a == r || s.b == r || s.more != nil && slices.Contains(s.more.replicas, r)
}

// IsOnly reports whether the bytes could not be had without r.
func (s Set[R]) IsOnly(r R) bool { return s == Only(r) }

// With returns s and r. Lost bytes stay lost.
func (s Set[R]) With(r R) Set[R] {
	var none R
	switch {
	case s.Has(r) || s.Loss() != nil:
	case s.a == none:
		s.a = r
	case s.b == none:
		s.b = r
	case s.more == nil:
		s.more = &more[R]{replicas: []R{r}}
	default:
		s.more = &more[R]{replicas: append(slices.Clip(s.more.replicas), r), zero: s.more.zero}
	}
	return s
}

// Without returns s less r, or ifLast if the bytes could not be had without r.
func (s Set[R]) Without(r R, ifLast Set[R]) Set[R] {
	if !s.Has(r) {
		return s
	}
	if s.IsOnly(r) {
		return ifLast
	}
	var rest Set[R]
	if s.Zero() {
		if rest.more = s.more; s.more.replicas != nil {
			rest = Zeros[R]()
		}
	}
	for o := range s.All {
		if o != r {
			rest = rest.With(o)
		}
	}
	return rest
}

// Equal reports whether s and o say the same.
func (s Set[R]) Equal(o Set[R]) bool {
	if s == o {
		return true
	}
	if s.more == nil || o.more == nil {
		return s.a == o.b && s.b == o.a && s.more == o.more
	}
	return s.more.zero == o.more.zero && s.more.loss == o.more.loss &&
		!s.Any(func(r R) bool { return !o.Has(r) }) && !o.Any(func(r R) bool { return !s.Has(r) })
}
