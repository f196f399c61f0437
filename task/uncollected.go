package task

import (
	"errors"
	"slices"
	"sync"

	"github.com/residency/residency/internal/hook"
)

// This file logs what a program would lose in silence by closing without waiting.

// uncollected has the first few failures of tasks that no call has returned. It has its own
// lock, since Handle.Err is called both with and without Runtime.mu.
type uncollected struct {
	mu       sync.Mutex
	failures []failure // guarded by mu
}

type failure struct {
	err   error
	group *Group // or nil
}

// add notes a task's error, unless the program asked for it or it only repeats another's.
func (u *uncollected) add(err error, g *Group) {
	if errors.Is(err, ErrCanceled) || errors.Is(err, ErrDependency) {
		return
	}
	const most = 8
	u.mu.Lock()
	defer u.mu.Unlock()
	noted := func(f failure) bool { return errors.Is(err, f.err) } // the two nodes of a reduction share one
	if len(u.failures) < most && !slices.ContainsFunc(u.failures, noted) {
		u.failures = append(u.failures, failure{err, g})
	}
}

// collect forgets the failure that err is, or stems from, and returns err.
func (u *uncollected) collect(err error) error {
	u.take(func(f failure) bool { return errors.Is(err, f.err) })
	return err
}

// collectGroup is collect for the result of a Wait, which stands for all the failures of g, or
// if that is nil of the tasks in no group.
func (u *uncollected) collectGroup(err error, g *Group) error {
	if err != nil {
		u.take(func(f failure) bool { return f.group == g || errors.Is(err, f.err) })
	}
	return err
}

func (u *uncollected) take(match func(failure) bool) (taken []error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.failures = slices.DeleteFunc(u.failures, func(f failure) bool {
		matches := match(f)
		if matches {
			taken = append(taken, f.err)
		}
		return matches
	})
	return taken
}

func (rt *Runtime) warnOfUncollected() {
	for _, err := range rt.uncollected.take(func(failure) bool { return true }) {
		hook.Open(rt.tracker).Log().Warn("a runtime closes with a task's error that no Wait has returned", "error", err)
	}
}

func (rt *Runtime) warnOfUnfinished() {
	rt.mu.Lock()
	tasks := rt.tasks
	rt.mu.Unlock()
	if tasks > 0 {
		hook.Open(rt.tracker).Log().Warn("the tracker closes under unfinished tasks, whose results may be missing; close the runtime first", "tasks", tasks)
	}
}
