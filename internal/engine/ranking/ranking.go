// Package ranking lists the replicas of one memory, tells its eviction policy what
// happens to them, and yields them in the order in which the policy would evict them.
// The memory's lock guards all of it.
package ranking

import (
	"github.com/google/btree"

	"github.com/residency/residency/evict"
)

// An Entry is a replica's part of a List.
type Entry struct {
	born, acquired uint64 // List.clock at the time
	hint           int64  // from the user
	search         uint32 // the last one that yielded it
	serial         uint32 // List.added when it was last added, prefetched or acquired
	id             evict.ID

	state  state
	worth  worth
	spared uint8 // see Spare
}

type state uint8

const (
	ranked   state = 1 << iota // the policy knows it, so it can be evicted
	counted                    // the policy has counted its next acquire already
	expected                   // it was prefetched, and has not been acquired since
	brought                    // and that prefetch allocated or copied
	last                       // see PutLast
)

// worth is what the policy has been told of an entry's bytes.
type worth uint8

const (
	dirty worth = 1 << iota
	worthless
	doubtful // see SetDoubtful; the policy is not told
)

func worthOf(isDirty, isWorthless bool) (w worth) {
	if isDirty {
		w |= dirty
	}
	if isWorthless {
		w |= worthless
	}
	return w
}

// Born returns when e was added, on the clock of Candidate.Acquired.
func (e *Entry) Born() uint64 { return e.born }

// Ranked reports whether the policy has e.
func (e *Entry) Ranked() bool { return e.state&ranked != 0 }

// Unused reports whether e was prefetched and has not been acquired since, however long ago.
func (e *Entry) Unused() bool { return e.state&expected != 0 }

// A Replica is what a List holds. Its zero value is none.
type Replica interface {
	comparable
	Entry() *Entry
}

// A List is the replicas of one memory.
type List[R Replica] struct {
	policy          evict.Policy
	entries         []R // by id, with holes
	freeIDs         []evict.ID
	clock           uint64 // counts additions and acquires
	added, searches uint32 // how many there have been
	ranked          int    // entries that the policy has
	doubtful        int    // of those
	refused         int    // prefetches that found no room, since one was last used
	skips           []skip // oldest first
	last, cursor    int    // entries that are put last, and the id at which NextLast goes on

	levels *btree.BTreeG[level] // by priority; empty while extras is nil
	extras []extra              // by id; nil while every priority has been zero
	walks  uint32               // how many there have been

	walk  walk[R]             // the one under way
	offer func(evict.ID) bool // walk.offer, made once
}

// New returns an empty list.
func New[R Replica](p evict.Policy) List[R] { return List[R]{policy: p, levels: newLevels()} }

// Len returns the number of entries.
func (l *List[R]) Len() int { return len(l.entries) - len(l.freeIDs) }

// All yields the replicas.
func (l *List[R]) All(yield func(R) bool) {
	var none R
	for _, r := range l.entries {
		if r != none && !yield(r) {
			return
		}
	}
}

// Add lists r, unranked.
func (l *List[R]) Add(r R) {
	e := r.Entry()
	if n := len(l.freeIDs); n > 0 {
		e.id, l.freeIDs = l.freeIDs[n-1], l.freeIDs[:n-1]
		l.entries[e.id] = r
	} else {
		e.id, l.entries = evict.ID(len(l.entries)), append(l.entries, r)
	}
	l.added++
	l.clock++
	e.born, e.serial, e.state = l.clock, l.added, counted
}

// Remove undoes Add. forRoom tells the policy that the bytes may well come back. It reports
// whether that wastes a prefetch.
func (l *List[R]) Remove(e *Entry, forRoom bool) (wasted bool) {
	l.Unrank(e, forRoom)
	var none R
	l.entries[e.id], l.freeIDs = none, append(l.freeIDs, e.id)
	return e.state&brought != 0
}

// Rank offers e to the policy. The ID of about is filled in.
func (l *List[R]) Rank(e *Entry, about evict.Entry) {
	about.ID = e.id
	if l.endSkips(about.Key) {
		l.refused = 0 // the caller does use what it prefetches
	}
	l.enterLevel(e.id, about.Priority)
	l.ranked++
	l.countDoubt(e, 1)
	l.policy.Add(about)
	if e.state |= ranked; e.worth&dirty != 0 {
		l.policy.Use(evict.Use{ID: e.id, Dirty: true})
	}
}

// Unrank takes e away from the policy, if that has it.
func (l *List[R]) Unrank(e *Entry, forRoom bool) {
	if e.Ranked() {
		l.forgetLast(e)
		e.state &^= ranked
		l.ranked--
		l.countDoubt(e, -1)
		l.leaveLevel(e.id)
		l.policy.Remove(evict.Removal{ID: e.id, Evicted: forRoom})
	}
}

// Rerank tells the policy of a change to about, if it has e. It keeps the hint.
func (l *List[R]) Rerank(e *Entry, about evict.Entry) {
	if e.Ranked() {
		l.Unrank(e, false)
		l.Rank(e, about)
		l.repeatHint(e)
	}
}

func (l *List[R]) repeatHint(e *Entry) {
	if e.worth&worthless != 0 {
		l.tell(e, evict.Never)
	} else if e.hint != evict.Unknown {
		l.Hint(e, e.hint)
	}
}

// Acquired reports n acquires of e, which end its hint. It reports whether they use what a
// prefetch brought.
func (l *List[R]) Acquired(e *Entry, n int) (prefetched bool) {
	l.PutBack(e)
	was := e.state
	if e.state &= ranked; was&expected != 0 {
		l.refused = 0
	}
	if !e.Ranked() {
		return was&brought != 0
	}
	if was&counted != 0 {
		n--
	}
	l.clock++
	e.acquired, e.serial, e.spared = l.clock, l.added, 0
	if n > 0 {
		e.hint = evict.Unknown
		l.policy.Use(evict.Use{ID: e.id, Count: n, Dirty: e.worth&dirty != 0})
	} else if e.hint != evict.Unknown {
		l.Hint(e, evict.Unknown)
	}
	return was&brought != 0
}

// Prefetched reports a prefetch of e, and whether it allocated or copies. A prefetch and the
// acquire that follows are one use. The policy hears of it now, as it does of a prefetch
// that adds a replica: otherwise a loop's hits would seem later than its misses.
func (l *List[R]) Prefetched(e *Entry, missed bool) {
	if l.PutBack(e); e.state&(ranked|counted) == ranked {
		l.policy.Use(evict.Use{ID: e.id, Count: 1, Dirty: e.worth&dirty != 0})
		l.repeatHint(e)
	}
	if e.state, e.serial = e.state|counted|expected, l.added; missed {
		e.state |= brought
	}
}

// Refused reports a prefetch that found no room, because it may not evict expected entries. If
// that keeps happening and none of them is acquired, they stop being expected.
func (l *List[R]) Refused() {
	if l.refused++; l.refused > 2*l.Len() {
		l.refused = 0
		for r := range l.All {
			r.Entry().state &^= expected
		}
	}
}

// Spare notes that another replica was evicted in place of e. It returns how often that has
// happened since e was acquired.
func (e *Entry) Spare() int {
	e.spared = min(e.spared, 254) + 1
	return int(e.spared)
}

// Hint reports when e is next needed.
func (l *List[R]) Hint(e *Entry, next int64) {
	if e.Ranked() {
		e.hint = next
		l.tell(e, next)
	}
}

// tell replaces the policy's hint for e, which may be that of PutLast.
func (l *List[R]) tell(e *Entry, next int64) {
	l.forgetLast(e)
	l.policy.Hint(evict.Hint{ID: e.id, Next: next})
}

// HasWorth reports whether SetWorth would change nothing. Whatever lock is held
// during every SetWorth of e is enough for it.
func (e *Entry) HasWorth(isDirty, isWorthless bool) bool {
	return e.worth&^doubtful == worthOf(isDirty, isWorthless)
}

// SetWorth reports whether evicting e would cost a write-back, and whether it has no
// valid byte, which makes it the first victim.
func (l *List[R]) SetWorth(e *Entry, isDirty, isWorthless bool) {
	was := e.worth
	if e.worth = was&doubtful | worthOf(isDirty, isWorthless); !e.Ranked() {
		return
	}
	if (was^e.worth)&dirty != 0 {
		l.policy.Use(evict.Use{ID: e.id, Dirty: isDirty})
	}
	if isWorthless {
		l.tell(e, evict.Never)
	} else if was&worthless != 0 || e.hint != evict.Unknown {
		l.tell(e, e.hint)
	}
}

// SetDoubtful reports whether evicting e waits for an event that is not certain to end.
func (l *List[R]) SetDoubtful(e *Entry, is bool) {
	if is == (e.worth&doubtful != 0) {
		return
	}
	if e.Ranked() {
		l.countDoubt(e, -1)
		defer l.countDoubt(e, 1)
	}
	e.worth ^= doubtful
}

func (l *List[R]) countDoubt(e *Entry, n int) {
	if e.worth&doubtful != 0 {
		l.doubtful += n
	}
}

// Undoubted returns how many ranked entries are not doubtful.
func (l *List[R]) Undoubted() int { return l.ranked - l.doubtful }

// Now returns a time after that of every Candidate so far, and not after any later acquire.
func (l *List[R]) Now() uint64 { return l.clock + 1 }
