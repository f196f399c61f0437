package task

import (
	"time"

	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/internal/observe"
)

// tellObservers tells the observers of f's kernels, which have just ended. They share its
// time evenly: waking for each of a chain would slow what is being measured.
func (f *flight) tellObservers(t flightTimes) {
	w := f.queue.worker
	record := observe.Record{Kind: observe.Kernel, Memory: (*engine.Memory)(w.memory).ID(), Bytes: f.bytes, Start: w.rt.timeOf(t.began)}
	record.Duration = time.Duration(t.ended-t.began) / time.Duration(len(f.events))
	for i, n := range f.nodes[:len(f.events)] {
		if n.copies || f.skipped(i) {
			continue
		}
		if f.sets != nil { // the flight's leases are those of the whole series
			record.Bytes = 0
			for i := range n.operands {
				record.Bytes += n.operands[i].shape.Size()
			}
		}
		if record.Name = n.built.kernel.Info().Name; f.results != nil {
			record.Err = f.results[i]
		}
		record.Runtime = w.rt
		engineOf(w.rt.tracker).Observers().Tell(record)
		record.Start = record.Start.Add(record.Duration)
	}
}
