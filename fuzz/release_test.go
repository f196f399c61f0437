package fuzz

import (
	"slices"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/tracker"
)

// A job is a command of the user's that has not been checked yet.
type job struct {
	touch
	a    *access
	want []byte
	ev   device.Event
	err  error
}

func (w *world) start(a *access, l *tracker.Lease, t touch) *job {
	t.offsets = offsets(l, a)
	j := &job{touch: t, a: a, want: a.b.values(a.at)}
	j.ev, j.err = a.m.start(a.b.Buffer, l, t)
	w.jobs = append(w.jobs, j)
	return j
}

// finishJobs waits for the user's commands, and checks what they read.
func (w *world) finishJobs() {
	for _, j := range w.jobs {
		if j.ev != nil {
			j.err = j.ev.Wait(w.patient)
		}
		if w.did(j.err, errKernel) && !j.write {
			if err := differ(j.data, j.want, j.a.at); err != nil {
				w.fail("%v: %v", j.a, err)
			}
		}
	}
	w.jobs = nil
}

type ending string

const (
	release      ending = "Release"
	releaseAfter ending = "ReleaseAfter"
	failAfter    ending = "ReleaseAfter a failing kernel"
	abort        ending = "Abort"
	cancel       ending = "Cancel"
)

func (w *world) ending() ending {
	return pick(w.choose, release, releaseAfter, release, releaseAfter, release, releaseAfter, cancel, abort, failAfter)
}

// finish reads and then writes under the leases of s, and ends them.
func (w *world) finish(s *set, how ending) {
	if how == failAfter && slices.ContainsFunc(s.as, func(a *access) bool { return a.m.sim == nil }) {
		how = releaseAfter
	}
	w.note("s%d.%s", s.id, how)
	first := len(w.jobs)
	last := make([]*job, len(s.as))
	for i, a := range s.as {
		if a.reads() {
			last[i] = w.start(a, s.ls[i], touch{data: make([]byte, len(a.at))})
		}
	}
	for i, a := range s.as {
		if a.writes() && how != cancel {
			w.serial++
			last[i] = w.start(a, s.ls[i], touch{data: stamp(a.at, w.serial), write: true, fails: how == failAfter})
		}
	}
	later := how == releaseAfter || how == failAfter
	for _, j := range w.jobs[first:] {
		if j.ev != nil && !later {
			j.err = j.ev.Wait(w.patient)
		}
	}
	for i, a := range s.as {
		a.b.lock(a.at, a.writes(), -1)
		w.endLease(a, s.ls[i], last[i], how)
	}
}

func (w *world) endLease(a *access, l *tracker.Lease, j *job, how ending) {
	if how == cancel {
		l.Cancel()
		return
	}
	if j.err != nil {
		how = abort
	}
	switch how {
	case abort:
		l.Abort()
	case release:
		l.Release()
	default:
		l.ReleaseAfter(j.ev)
	}
	switch {
	case !a.writes():
	case how == abort || how == failAfter:
		a.b.lose(a.at, how == failAfter)
	case a.b.purgeable && (a.m.index > 0 || a.b.onDisk && a.b.file == nil):
		a.b.write(a.at, j.data, a.m.bit(), unsure)
	default:
		a.b.write(a.at, j.data, a.m.bit(), sound)
	}
}

// stall holds some commands back while the next operations run.
func (w *world) stall() {
	if m := w.device(); m.sim != nil && !w.Audit {
		ops := pick(w.choose, sim.Launch, sim.Upload, sim.Download, sim.Local|sim.Peer|sim.Fill, sim.AnyOp)
		w.note("m%d.Stall(%v)", m.index, ops)
		stallBriefly(m.sim, ops)
	}
}

// stallBriefly resumes by itself, as the caller may come to wait for what it holds.
func stallBriefly(d *sim.Device, ops sim.Op) {
	time.AfterFunc(time.Millisecond, d.Stall(ops).Resume)
}
