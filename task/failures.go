package task

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
)

// A failure is the error of a task that was neither cancelled nor failed by another task. It is
// collected once a call has returned it, or an error that stems from it. Runtime.Close returns
// the others, so that a program which never waits still hears of them.
type failure struct {
	error
	tally     *tally // immutable
	collected bool   // by itself; guarded by failures.mu
}

func (f *failure) Unwrap() error { return f.error }

// A tally counts the failures that one Wait stands for: those of a group, or of the tasks in none,
// since the last Wait. failures.mu guards it.
type tally struct {
	uncollected int
	collected   bool // all of them are
}

// failures knows which failures of a runtime are uncollected. It has its own lock, since Handle.Err
// is called both with and without Runtime.mu.
type failures struct {
	collections atomic.Uint64 // rises whenever some are collected

	mu sync.Mutex
	// Guarded by mu, as is Group.tally.
	uncollected int
	first       []*failure // a few of those; keeping all would take memory without bound
	ungrouped   *tally
}

// tallyLocked returns where the tally of g is, or that of the tasks in no group if g is nil.
func (fs *failures) tallyLocked(g *Group) **tally {
	if g == nil {
		return &fs.ungrouped
	}
	return &g.tally
}

// add makes a failure of the error of a task of g, which may be nil.
func (fs *failures) add(err error, g *Group) *failure {
	const most = 16
	fs.mu.Lock()
	defer fs.mu.Unlock()
	t := fs.tallyLocked(g)
	if *t == nil || (*t).collected {
		*t = new(tally)
	}
	f := &failure{error: err, tally: *t}
	f.tally.uncollected++
	fs.uncollected++
	fs.first = slices.DeleteFunc(fs.first, (*failure).isCollectedLocked)
	if len(fs.first) < most {
		fs.first = append(fs.first, f)
	}
	return f
}

func (f *failure) isCollectedLocked() bool { return f.collected || f.tally.collected }

func (fs *failures) isCollected(f *failure) bool {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	return f.isCollectedLocked()
}

// collect collects every failure that err stems from, and returns err.
func (fs *failures) collect(err error) error {
	switch f := err.(type) { //nolint:errorlint // errors.As would stop at the first
	case interface{ Unwrap() []error }:
		for _, part := range f.Unwrap() {
			_ = fs.collect(part) // it is within err
		}
	case *failure:
		fs.mu.Lock()
		defer fs.mu.Unlock()
		if !f.isCollectedLocked() {
			f.collected = true
			f.tally.uncollected--
			fs.uncollected--
			fs.collections.Add(1)
		}
	default:
		if cause := errors.Unwrap(err); cause != nil {
			_ = fs.collect(cause) // likewise
		}
	}
	return err
}

// collectAll is collect for the result of a Wait, which stands for all the failures of g, or if
// that is nil of the tasks in no group.
func (fs *failures) collectAll(err error, g *Group) error {
	if fs.collect(err) != nil {
		fs.mu.Lock()
		defer fs.mu.Unlock()
		if t := *fs.tallyLocked(g); t != nil && !t.collected {
			t.collected = true
			fs.uncollected -= t.uncollected
			fs.collections.Add(1)
		}
	}
	return err
}

func causeOf(err error) *failure {
	if err == nil {
		return nil
	}
	var f *failure
	errors.As(err, &f)
	return f
}

// report returns the uncollected failures, or nil.
func (fs *failures) report() error {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	var all []error
	for _, f := range fs.first {
		if !f.isCollectedLocked() {
			all = append(all, f)
		}
	}
	if more := fs.uncollected - len(all); more > 0 {
		all = append(all, fmt.Errorf("task: %d further tasks have failed", more))
	}
	return errors.Join(all...)
}
