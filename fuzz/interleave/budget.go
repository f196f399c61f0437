package main

import (
	"context"
	"errors"
	"os"

	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/internal/engine/room"

	"github.com/residency/residency/internal/sched"
	"github.com/residency/residency/tracker"
)

// A sharedBudget starts with nothing free, and wakes only for a Want that stands.
type sharedBudget struct {
	member     room.Member
	free, want int64
}

func (q *sharedBudget) Begin(t room.Member) { q.member = t }
func (*sharedBudget) Total() int64          { return roomy }
func (*sharedBudget) Name() string          { return "budget" }
func (*sharedBudget) Lack(int64)            {}
func (*sharedBudget) End()                  {}

func (q *sharedBudget) Take(n int64) bool {
	if n > q.free {
		return false
	}
	q.free -= n
	return true
}

func (q *sharedBudget) Want(n int64) { q.want = n; q.wake() }

func (q *sharedBudget) wake() {
	if q.want > 0 && q.want <= q.free {
		q.member.Wake()
	}
}

// An older request for a shared budget overtakes one that then gives up. Other
// processes must still hear that it waits.
func overtakenWant(w *world) []func() {
	q := new(sharedBudget)
	must(w.gpu.Detach(forever))
	w.attach(tracker.MemoryOption(engine.WithBudget(q)), tracker.NoCache())
	held := w.acquire(forever, read(w.host, 0, half))
	ctx, cancel := context.WithCancel(forever)
	w.excused = context.Canceled
	gone := false
	return []func(){
		w.use(update(w.gpu, 0, half)),
		func() { w.release(w.acquire(ctx, read(w.gpu, half, size))); gone = true },
		func() {
			w.release(held)
			cancel()
			sched.Await(func() bool { return gone })
			q.free = roomy
			q.wake()
		},
	}
}

func (*sharedBudget) Pledge(context.Context, int64) (*os.File, error) {
	return nil, errors.ErrUnsupported
}

func (*sharedBudget) Pledged(bool) int64 { return 0 }
