package tracker_test

import (
	"fmt"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// fanOutWorld has four simulated devices with no peer path.
func fanOutWorld(t *testing.T, hostBudget int64) *world {
	t.Helper()
	devs := make([]device.Device, 4)
	for i := range devs {
		devs[i] = sim.New(sim.Config{Align: 128})
	}
	return worldOf(t, tracker.New(tracker.HostBudget(hostBudget)), devs, tracker.Budget(32*mib))
}

// fanOuts are the ways to bring some reads to every device.
var fanOuts = map[string]func(*world, []tracker.Access){
	"acquires in turn": func(w *world, as []tracker.Access) {
		for _, m := range w.d {
			w.ok(w.toucher(m, as...).wait())
		}
	},
	"acquires at once": func(w *world, as []tracker.Access) {
		var all []actor
		for _, m := range w.d {
			all = append(all, w.toucher(m, as...))
		}
		for _, a := range all {
			w.ok(a.wait())
		}
	},
	"prefetches": func(w *world, as []tracker.Access) {
		for _, m := range w.d {
			for _, a := range as {
				w.ok(m.Prefetch(w.ctx, a))
			}
		}
		for _, m := range w.d {
			w.ok(w.toucher(m, as...).wait())
		}
	},
	"tasks": func(w *world, as []tracker.Access) {
		rt, err := task.New(w.tr, task.Config{})
		w.ok(err)
		_, err = rt.Prefetch(w.ctx, len(w.d), as...)
		w.ok(err)
		w.ok(rt.Close(w.ctx))
	},
}

func TestAFileIsReadOnceForAllDevices(t *testing.T) {
	const size = 12 * mib
	for name, fanOut := range fanOuts {
		for _, budget := range []int64{2 * mib, 12 * mib, 64 * mib} {
			for _, parts := range []int{1, 48} {
				t.Run(fmt.Sprintf("%s/host of %d MiB/%d parts", name, budget/mib, parts), func(t *testing.T) {
					w := fanOutWorld(t, budget)
					f := w.file(size, tracker.ReadOnly())
					var as []tracker.Access
					for lo := 0; lo < size; lo += size / parts {
						as = append(as, f.Read(lo, lo+size/parts))
					}
					fanOut(w, as)
					for _, m := range w.d {
						w.equal("bytes uploaded", m.Stats().Uploaded, size)
						for lo := 0; lo < size; lo += size / parts {
							w.read(m, f.buffer, lo, lo+size/parts)
						}
					}
					w.equal("bytes read", w.tr.Disk().Stats().Downloaded, size)
				})
			}
		}
	}
}

func TestATileOfAFileIsReadOnceForAllDevices(t *testing.T) {
	const rows, width, pitch = 512, 4 * kib, 8 * kib
	for _, budget := range []int64{2 * mib, 64 * mib} {
		w := fanOutWorld(t, budget)
		f := w.file(rows * pitch)
		tile := f.View(128, tracker.Dim{Count: rows, Stride: pitch}, tracker.Dim{Count: width, Stride: 1}).Read()
		fanOuts["acquires at once"](w, []tracker.Access{tile})
		for _, m := range w.d {
			for row := range rows {
				w.read(m, f.buffer, 128+row*pitch, 128+row*pitch+width)
			}
		}
		w.equal("bytes read", w.tr.Disk().Stats().Downloaded, rows*width)
		w.equal("bytes written", w.tr.Disk().Stats().Uploaded, 0)
	}
}

func TestTheFileServesEachDeviceWhileLeasesFillTheHost(t *testing.T) {
	w := fanOutWorld(t, 2*mib)
	full := w.allocate(int(w.h.Room()) / chunk * chunk)
	defer w.acquire(w.h, full.Write(0, full.Len())).Release()
	rest := w.file(chunk)
	defer w.acquire(w.h, rest.Write(0, int(w.h.Room()))).Cancel()
	f := w.file(mib, tracker.ReadOnly())
	for _, m := range w.d {
		w.read(m, f.buffer, 0, mib)
	}
	w.equal("bytes read", w.tr.Disk().Stats().Downloaded, 4*mib)
}
