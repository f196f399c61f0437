package ranking

import (
	"slices"

	"github.com/residency/residency/evict"
)

// A Candidate is a replica that the policy would let go.
type Candidate[R any] struct {
	Item     R
	Priority int
	Expected bool   // see List.Expected
	InDoubt  bool   // see List.SetDoubtful
	Acquired uint64 // when it last was, or else when it was added
	Age      int    // how many replicas have been added since then
}

// A Search yields each ranked entry once, over several calls between which the list
// may change. Searches that overlap in time can make each other repeat entries.
type Search uint32

// NewSearch starts a search.
func (l *List[R]) NewSearch() Search {
	l.searches = max(1, l.searches+1)
	return Search(l.searches)
}

// Take appends r to batch, unless it is unranked, is above a priority, or s has yielded it.
func (l *List[R]) Take(s Search, r R, highest int, batch []Candidate[R]) []Candidate[R] {
	var none R
	if r == none {
		return batch
	}
	e := r.Entry()
	if e.state&ranked == 0 || e.search == uint32(s) || l.priorityOf(e.id) > highest {
		return batch
	}
	e.search = uint32(s)
	return append(batch, l.candidate(r))
}

func (l *List[R]) candidate(r R) Candidate[R] {
	e := r.Entry()
	return Candidate[R]{r, l.priorityOf(e.id), l.Expected(e), e.worth&doubtful != 0, max(e.born, e.acquired), int(l.added - e.serial)}
}

// Expected reports whether e was prefetched of late, and has not been acquired since. Skips make
// that last longer: their bytes come first, and show that the caller looks further ahead than the list
// is long: TestPrefetchingFurtherThanTheBudgetHoldsCostsNoUploads.
func (l *List[R]) Expected(e *Entry) bool {
	lasts := l.Len()
	if len(l.skips) > 0 {
		lasts += maxSkips
	}
	return e.Unused() && int(l.added-e.serial) < lasts
}

// Next appends up to n more entries to batch, which is empty: lower priorities first, and within
// each the policy's best victim first. Whatever a faulty policy leaves out follows, so that it
// cannot cause a hang.
func (l *List[R]) Next(s Search, n int, batch []Candidate[R]) []Candidate[R] {
	w := &l.walk
	*w = walk[R]{l: l, search: s, n: n, calls: 2 * len(l.entries), batch: batch}
	l.walks = max(1, l.walks+1)
	w.level, _ = l.levels.Min()
	if l.offer == nil {
		l.offer = w.offer
	}
	l.policy.Victims(l.offer)
	for id := 0; id < len(l.entries) && len(w.batch) < n; id++ {
		w.visit(evict.ID(id))
	}
	batch = w.batch
	*w = walk[R]{} // it takes no more calls, in case the policy keeps the function
	return batch
}

// offer is what the policy calls with each victim.
func (w *walk[R]) offer(id evict.ID) bool {
	w.calls--
	if w.calls >= 0 && id >= 0 && int(id) < len(w.l.entries) {
		w.visit(id)
	}
	return len(w.batch) < w.n && w.calls > 0
}

// A walk is one pass over the policy's victims.
type walk[R Replica] struct {
	l        *List[R]
	search   Search
	n, calls int // the entries wanted, and the calls that the policy may still make
	batch    []Candidate[R]

	level level              // the priority being yielded, and how many of its entries are still to come
	early map[int][]evict.ID // of higher priorities
}

// visit takes the entry if its priority is the one being yielded, and otherwise keeps it in
// w.early until that priority's turn.
func (w *walk[R]) visit(id evict.ID) {
	l := w.l
	var none R
	if len(w.batch) == w.n || l.entries[id] == none {
		return
	}
	if l.levels.Len() <= 1 {
		w.batch = l.Take(w.search, l.entries[id], w.level.priority, w.batch)
		return
	}
	if l.entries[id].Entry().state&ranked == 0 || l.extras[id].walk == l.walks {
		return
	}
	extra := &l.extras[id]
	if extra.walk = l.walks; extra.priority != w.level.priority {
		if w.early == nil {
			w.early = map[int][]evict.ID{}
		}
		w.early[extra.priority] = append(w.early[extra.priority], id)
		return
	}
	for due := []evict.ID{id}; len(due) > 0 && len(w.batch) < w.n; {
		w.batch, due = l.Take(w.search, l.entries[due[0]], w.level.priority, w.batch), due[1:]
		if w.level.count--; w.level.count == 0 {
			w.level = l.levelAbove(w.level.priority)
			due = slices.Clip(w.early[w.level.priority])
			delete(w.early, w.level.priority)
		}
	}
}
