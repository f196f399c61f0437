package task

import (
	"time"

	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/internal/observe"
)

// tellObservers tells the observers of f's kernels, which have just ended. They share its
// time evenly: waking for each of a batch would slow what is being measured.
func (f *flight) tellObservers(t flightTimes) {
	w := f.queue.worker
	record := observe.Record{Kind: observe.Kernel, Memory: (*engine.Memory)(w.memory).ID(), Bytes: f.bytes, Start: w.rt.timeOf(t.began)}
	record.Duration = (t.ended - t.began) / time.Duration(len(f.events))
	for i, n := range f.nodes[:len(f.events)] {
		if n.kind != kernelKind || f.skipped(i) {
			continue
		}
		if f.sharesLeases() { // the flight's leases are those of the whole batch
			record.Bytes = n.bytes()
		}
		record.Name = n.builtOn(w).kernel.Info().Name
		if f.results != nil {
			record.Err = f.results[i]
		}
		record.Runtime = w.rt
		engineOf(w.rt.tracker).Observers().Tell(record)
		record.Start = record.Start.Add(record.Duration)
	}
}
