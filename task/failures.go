package task

import (
	"errors"
	"fmt"
	"slices"
)

// A failure is the error of a task that was neither cancelled nor failed by another task. It is
// collected once a call has returned it, or an error that stems from it. Runtime.Close returns
// the others, so that a program which never waits still hears of them.
type failure struct {
	error
	tally     *tally // immutable
	serial    int    // among the failures of its tally; immutable
	collected bool   // by itself; guarded by Runtime.mu
}

func (f *failure) Unwrap() error           { return f.error }
func (f *failure) isCollectedLocked() bool { return f.collected || f.serial <= f.tally.collectedUpTo }

// causeOf returns the failure that err stems from, or nil.
func causeOf(err error) *failure {
	if err == nil {
		return nil
	}
	var f *failure
	errors.As(err, &f)
	return f
}

// A tally is the errors that one Wait stands for: those of a group, or of the tasks in none.
// Runtime.mu guards it.
type tally struct {
	first                   error // what Wait returns
	failures, collectedUpTo int   // serials
	uncollected             int
}

// noteLocked keeps err for Wait, unless that has an error that stems from a failure.
func (t *tally) noteLocked(err error) {
	if t.first == nil {
		t.first = err
	} else if causeOf(t.first) == nil && causeOf(err) != nil { // or a mere cancellation would hide it
		t.first = errors.Join(t.first, err)
	}
}

func (n *node) tally() *tally {
	if n.group != nil {
		return n.group.tally
	}
	return &n.worker.rt.failures.ungrouped
}

// failures knows which failures of a runtime are uncollected. Runtime.mu guards it.
type failures struct {
	ungrouped   tally
	uncollected int
	first       []*failure // a few of those; keeping all would take memory without bound
	unswept     bool       // some were collected since unwrittenBytes last looked
}

func (fs *failures) addLocked(err error, t *tally) *failure {
	const most = 16
	t.failures++
	t.uncollected++
	fs.uncollected++
	f := &failure{error: err, tally: t, serial: t.failures}
	fs.first = slices.DeleteFunc(fs.first, (*failure).isCollectedLocked)
	if len(fs.first) < most {
		fs.first = append(fs.first, f)
	}
	return f
}

// collectLocked collects every failure that err stems from, and returns err.
func (fs *failures) collectLocked(err error) error {
	switch f := err.(type) { //nolint:errorlint // errors.As would stop at the first
	case *failure:
		if !f.isCollectedLocked() {
			f.collected, fs.unswept = true, true
			f.tally.uncollected--
			fs.uncollected--
		}
	case interface{ Unwrap() []error }:
		for _, part := range f.Unwrap() {
			_ = fs.collectLocked(part) // it is within err
		}
	case interface{ Unwrap() error }:
		_ = fs.collectLocked(f.Unwrap()) // likewise
	}
	return err
}

// collectAllLocked returns the result of a Wait, which stands for all the failures of t.
func (fs *failures) collectAllLocked(t *tally) error {
	if t.uncollected > 0 {
		fs.uncollected, fs.unswept = fs.uncollected-t.uncollected, true
		t.uncollected, t.collectedUpTo = 0, t.failures
	}
	return fs.collectLocked(t.first) // it may stem from a failure of another tally
}

// reportLocked returns the uncollected failures, or nil.
func (fs *failures) reportLocked() error {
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
