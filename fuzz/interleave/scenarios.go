package main

import (
	"context"

	"github.com/residency/residency/internal/sched"
	"github.com/residency/residency/tracker"
)

// A scenario prepares a world, and returns the actors that race in it.
type scenario struct {
	name   string
	budget int64
	actors func(w *world) []func()
	long   bool // it has so many steps that it gets one preemption fewer
}

func (s scenario) run() {
	w := newWorld(s.budget)
	sched.Race(s.actors(w)...)
	w.close()
}

const (
	half  = size / 2
	roomy = 4 * size
)

var scenarios = []scenario{
	{name: "slow-writer", budget: roomy, actors: slowWriter},
	{name: "slow-reader", budget: roomy, actors: slowReader},
	{name: "links", budget: roomy, actors: links},
	{name: "abort", budget: roomy, actors: abort},
	{name: "set", budget: roomy, actors: setBacksOut},
	{name: "room", budget: half, actors: roomRace},
	{name: "evict", budget: roomy, actors: evict},
	{name: "waiter", budget: roomy, actors: waiter},
	{name: "cancel", budget: roomy, actors: cancelledWaiter},
	{name: "event", budget: roomy, actors: pendingEvent},
	{name: "collect", budget: roomy, actors: collect},
	{name: "unregister", budget: roomy, actors: unregister},
	{name: "refusal", budget: roomy, actors: refusal},
	{name: "write-back", budget: roomy, actors: writeBack},
	{name: "overwritten", budget: roomy, actors: overwritten},
	{name: "pin", budget: roomy, actors: pin},
	{name: "bystander", budget: roomy, actors: bystander},
	{name: "promise", budget: roomy, actors: promise},
	{name: "broken", budget: roomy, actors: brokenPromise, long: true},
	{name: "want", budget: roomy, actors: overtakenWant, long: true},
}

// A read hit and a write hit meet a writer on another memory.
func slowWriter(w *world) []func() {
	w.warm(update(w.gpu, 0, size))
	return []func(){w.use(read(w.gpu, 0, size)), w.use(update(w.gpu, 0, size)), w.use(update(w.host, 0, size))}
}

// A reader on another memory must stop write hits, but need not stop read hits.
func slowReader(w *world) []func() {
	w.warm(update(w.gpu, 0, size))
	return []func(){w.use(read(w.gpu, 0, size)), w.use(update(w.gpu, 0, size)), w.use(read(w.host, 0, half))}
}

// Three hits on overlapping ranges of one replica exclude each other with no lock.
func links(w *world) []func() {
	a, b, c := read(w.host, 0, size), update(w.host, 0, half), update(w.host, align, half+align)
	w.warm(a, b, c)
	return []func(){w.use(a), w.use(b), w.use(c)}
}

// A hit must not get the bytes that a linked grant is aborting.
func abort(w *world) []func() {
	a, b := read(w.host, 0, size), update(w.host, 0, half)
	w.warm(a, b)
	return []func(){w.use(a), w.use(b), func() {
		set := w.acquire(forever, b)
		w.finish(set)
		for i := range half {
			w.lost[i] = true
		}
		set[0].Abort()
	}}
}

// Sets in opposite orders each back out of a partial hit.
func setBacksOut(w *world) []func() {
	a, b := update(w.host, 0, half), update(w.host, half, size)
	w.warm(a, b)
	return []func(){w.use(a, b), w.use(b, a), w.use(read(w.host, half, size))}
}

// A release and a hit meet a request that needs the room of their dirty replica.
func roomRace(w *world) []func() {
	a := read(w.gpu, 0, half)
	w.warm(update(w.gpu, 0, half))
	held := w.acquire(forever, a)
	return []func(){func() { w.release(held) }, w.use(a), w.use(read(w.gpu, half, size))}
}

// Hits meet an eviction that waits for them, and removes their grant.
func evict(w *world) []func() {
	w.warm(update(w.gpu, 0, size))
	return []func(){w.use(read(w.gpu, 0, size)), w.use(update(w.gpu, 0, size)), func() { must(w.gpu.Evict(forever, w.buf)) }}
}

// A writer has to be woken by the last of two readers that entered as hits.
func waiter(w *world) []func() {
	a := read(w.host, 0, size)
	w.warm(a)
	held := w.acquire(forever, a)
	return []func(){func() { w.release(held) }, w.use(a), w.use(update(w.gpu, 0, half))}
}

// A writer that gives up has to wake the reader behind it. The lease that it waits
// for outlasts that reader.
func cancelledWaiter(w *world) []func() {
	a := read(w.host, 0, size)
	held := w.acquire(forever, a)
	ctx, cancel := context.WithCancel(forever)
	w.excused = context.Canceled
	return []func(){
		func() { w.release(w.acquire(ctx, update(w.host, 0, half))) },
		func() { w.use(a)(); w.release(held) },
		func() { sched.Step(); cancel() },
	}
}

// No hit may pass a write that was released before its command ended.
func pendingEvent(w *world) []func() {
	a := update(w.gpu, 0, size)
	w.warm(a)
	return []func(){w.use(read(w.gpu, 0, size)), w.use(read(w.host, 0, size)), func() {
		set, command := w.acquire(forever, a), new(event)
		set[0].ReleaseAfter(command)
		w.finish(set)
		w.write(set[0])
		command.ended = true
	}}
}

type event struct{ ended bool }

func (e *event) Wait(context.Context) error {
	sched.Await(func() bool { return e.ended })
	return nil
}

func (e *event) Poll() (bool, error) {
	sched.Step()
	return e.ended, nil
}

// Hits push their grants on the noted stack while it is being collected.
func collect(w *world) []func() {
	a, b := read(w.gpu, 0, half), read(w.gpu, half, size)
	w.warm(a, b)
	w.gpu.Stats()
	return []func(){
		func() { w.warm(a, b) },
		func() { w.warm(b, a) },
		func() { w.gpu.Stats(); w.gpu.Stats() },
	}
}

// Unregister waits for the hits that got in, and keeps what they wrote.
func unregister(w *world) []func() {
	w.warm(update(w.gpu, 0, size))
	return []func(){w.use(read(w.gpu, 0, size)), w.use(update(w.gpu, 0, size)), w.unregister()}
}

// Once a miss has been refused, no hit gets in; and the miss gives its memory back.
func refusal(w *world) []func() {
	a := read(w.host, 0, half)
	w.warm(a)
	return []func(){w.use(a), w.use(read(w.gpu, half, size)), w.unregister()}
}

func (w *world) unregister() func() {
	w.excused = tracker.ErrClosed
	return func() {
		must(w.buf.Unregister(forever))
		if w.ended = true; len(w.held) > 0 {
			sched.Failf("unregistered while %v is held", w.held[0].access)
		}
		w.compareSlice()
	}
}

// A write-back holds no range lock, and must not land on what the host is writing.
func writeBack(w *world) []func() {
	w.warm(update(w.gpu, 0, size))
	return []func(){
		w.use(replace(w.host, 0, size)),
		w.use(read(w.gpu, 0, size)),
		func() { must(w.gpu.Evict(forever, w.buf)) },
	}
}

// Nor may it make old bytes valid, if a write elsewhere commits while it is under way.
func overwritten(w *world) []func() {
	w.warm(update(w.gpu, 0, half))
	held := w.acquire(forever, replace(w.gpu, 0, size))
	return []func(){
		func() { w.release(held) },
		w.use(read(w.host, 0, half)),
		func() { must(w.gpu.Evict(forever, w.buf)) },
	}
}

// A mirrored pin needs both room and no writers, and a writer needs room too.
func pin(w *world) []func() {
	filler, err := tracker.Register(w.t, make([]byte, roomy))
	must(err)
	full, err := w.gpu.Acquire(forever, filler.Read(0, roomy))
	must(err)
	w.acquires++
	return []func(){full.Release, w.use(update(w.gpu, 0, half)), func() { must(w.gpu.Pin(forever, w.buf)) }}
}

// A hit needs no lock wherever two slow paths on other bytes of its buffer have
// stalled, even as they rebuild the table that it searches.
func bystander(w *world) []func() {
	a := update(w.host, 0, align)
	w.warm(a, read(w.host, align, half))
	return []func(){
		func() { sched.LockFree(w.use(a)) },
		w.use(update(w.gpu, half, size)),
		w.use(read(w.host, half, size)),
	}
}
