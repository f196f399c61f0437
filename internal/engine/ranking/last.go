package ranking

import "github.com/residency/residency/evict"

// PutLast hints that e is needed at once, so that searches stop passing over it. That lasts
// until PutBack, or e's next use or hint. It leaves an entry that has a hint alone.
//
// Taking e from the policy would have the same effect, but would lose its history.
func (l *List[R]) PutLast(e *Entry) {
	if e.state&(ranked|last) == ranked && e.hint == evict.Unknown {
		l.tell(e, 1)
		e.state |= last
		l.last++
	}
}

// PutBack undoes PutLast.
func (l *List[R]) PutBack(e *Entry) {
	switch {
	case e.state&last == 0:
	case e.worth&worthless != 0:
		l.tell(e, evict.Never)
	default:
		l.tell(e, evict.Unknown)
	}
}

func (l *List[R]) forgetLast(e *Entry) {
	if e.state&last != 0 {
		e.state &^= last
		l.last--
	}
}

// NextLast returns each entry that is put last in turn, round and round. To take constant time
// it may find none, and then the next call goes on from there.
func (l *List[R]) NextLast() (c Candidate[R], ok bool) {
	const reach = 64
	var none R
	for i := 0; i < reach && l.last > 0; i++ {
		l.cursor = (l.cursor + 1) % len(l.entries)
		if r := l.entries[l.cursor]; r != none && r.Entry().state&last != 0 {
			return l.candidate(r), true
		}
	}
	return c, false
}
