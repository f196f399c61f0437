package ranking

import (
	"github.com/google/btree"

	"github.com/residency/residency/evict"
)

// A level is the ranked entries of one priority.
type level struct{ priority, count int }

func newLevels() *btree.BTreeG[level] {
	return btree.NewG(16, func(a, b level) bool { return a.priority < b.priority })
}

// An extra is what an entry needs only once some priority is not zero.
type extra struct {
	priority int
	walk     uint32 // the last that visited it
}

func (l *List[R]) priorityOf(id evict.ID) int {
	if l.extras == nil {
		return 0
	}
	return l.extras[id].priority
}

// HasPriorities reports whether any priority has been other than zero.
func (l *List[R]) HasPriorities() bool { return l.extras != nil }

// Lowest returns the lowest priority that is ranked.
func (l *List[R]) Lowest() int {
	lowest, _ := l.levels.Min()
	return lowest.priority
}

// enterLevel counts an entry that is about to be ranked. While all priorities are zero there
// are no levels.
func (l *List[R]) enterLevel(id evict.ID, priority int) {
	if l.extras == nil {
		if priority == 0 {
			return
		}
		l.addToLevel(0, l.ranked)
	}
	l.extras = append(l.extras, make([]extra, len(l.entries)-len(l.extras))...)
	l.extras[id].priority = priority
	l.addToLevel(priority, 1)
}

func (l *List[R]) leaveLevel(id evict.ID) {
	if l.extras != nil {
		l.addToLevel(l.extras[id].priority, -1)
	}
}

func (l *List[R]) addToLevel(priority, n int) {
	old, _ := l.levels.Get(level{priority: priority})
	if old.count+n == 0 {
		l.levels.Delete(level{priority: priority})
	} else {
		l.levels.ReplaceOrInsert(level{priority, old.count + n})
	}
}

// levelAbove returns the next level, or one with no entries.
func (l *List[R]) levelAbove(priority int) level {
	next := level{priority: priority}
	l.levels.AscendGreaterOrEqual(next, func(o level) bool {
		if o.priority > priority {
			next = o
		}
		return o.priority == priority
	})
	return next
}
