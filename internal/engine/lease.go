package engine

import (
	"context"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/certain"
	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/event"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/region"
)

// EndLease ends l, which may be nil or have ended. Unless done is nil, a command still uses the bytes.
func EndLease(l *Lease, how coherence.Ending, done device.Event) {
	u := l.End(how, done)
	if u == nil {
		return
	}
	r := u.Grant().Replica()
	st := r.State()
	if st.Buffer().Supervised() {
		endSupervised(st, u)
		return
	}
	if u.MayWrite() {
		r.Memory().CheckLost()
	}
	var ended *coherence.Outcome
	if done == nil && len(u.Ready) > 0 {
		if o, finished := poll(u); finished {
			ended = &o
		}
		settleFinished(st, st.Earlier(u))
	}
	doChores(st, st.EndLease(u, ended))
}

// Release is EndLease for a lease whose work has finished.
func Release(l *Lease) { EndLease(l, coherence.Commit, nil) }

// AwaitLease is tracker.Lease.Wait.
func AwaitLease(ctx context.Context, l *Lease) error {
	if err := fault.CheckContext(ctx); err != nil {
		return err
	}
	for _, ev := range l.Events() {
		g := l.Grant()
		err := awaitCounted(ctx, ev, g.Replica())
		if fault.CutShort(ctx, err) {
			return g.Replica().State().WaitError("bytes "+g.Shape().String(), err)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// awaitCounted waits for ev, and charges meter for the time unless ev charges its own.
func awaitCounted(ctx context.Context, ev device.Event, meter event.Meter) error {
	if j, ok := ev.(*event.Job); ok && j.Meter != nil {
		return j.Wait(ctx)
	}
	if done, err := ev.Poll(); done {
		return err
	}
	var s event.Stall
	s.BeginEvents()
	defer meter.CountStall(s)
	return ev.Wait(ctx)
}

// endSupervised ends a supervised lease: at once if its events have ended, and otherwise in a job.
func endSupervised(st *coherence.State, u *coherence.Record) {
	t := trackerOf(st.Buffer())
	t.debug.end(u)
	if o, finished := poll(u); finished && u.Done == nil {
		t.finishSupervised(st, u, o)
		u.Leave()
		return
	}
	j := event.NewJob(certain.All(u.Done) && certain.All(u.Ready...))
	t.jobs.Add(1) // while the lease still keeps Close waiting
	chores := st.Delegate(u, j)
	go func() {
		defer t.jobs.Done()
		o, _ := waitFor(context.Background(), u) // that context never ends
		t.finishSupervised(st, u, explain(u, o))
		j.End(event.Stall{}, nil)
	}()
	doChores(st, chores)
}

// finishSupervised applies a supervised lease whose events have ended. On a guarded buffer
// it then brings what was written to the home, and gives up the claim.
func (t *Tracker) finishSupervised(st *coherence.State, u *coherence.Record, o coherence.Outcome) {
	g, guard := u.Grant(), st.Buffer().Guard
	g.Replica().Memory().CheckLost()
	t.debug.finish(u)
	for _, s := range st.Apply(u, o) {
		shareWrite(st, s)
	}
	if guard != nil {
		guard.Unlock(coherence.Claim{Bytes: g.Shape(), Write: u.MayWrite()})
	}
}

// shareWrite brings s to the home, and tells the guard what became of it.
func shareWrite(st *coherence.State, s region.Shape) {
	const attempts = 3 // a failure loses the bytes, so it is worth repeating
	ctx, guard := context.Background(), st.Buffer().Guard
	var err error
	for range attempts {
		if err = fetch(ctx, []*coherence.Need{st.BringHome(s)}, new(event.Stall)); err == nil {
			break
		}
	}
	current, gone := st.ShareWrite(s, err)
	if len(gone) > 0 { // an eviction's write-back must not outlast the claim
		_ = outlast(ctx, func() *coherence.Obstacle { return st.Moving(s) }) // that context never ends
	}
	for _, s := range current {
		guard.Wrote(s, false)
	}
	for _, s := range gone {
		guard.Wrote(s, true)
	}
}
