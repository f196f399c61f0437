package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// Tasks tell the device's policy when each chunk is next needed, so the device keeps other
// chunks in each pass. The host should still have what the device lacks.
func TestLoopOfTasksReadsLittleFromDisk(t *testing.T) {
	const chunk = 16 << 10
	for _, c := range []struct{ onDevice, onHost, chunks int }{{64, 64, 192}, {96, 32, 192}, {32, 128, 224}} {
		for _, queued := range []int{1, 8} {
			t.Run(fmt.Sprint(c, queued), func(t *testing.T) {
				path := filepath.Join(t.TempDir(), "data")
				testdev.OK(t, os.WriteFile(path, make([]byte, c.chunks*chunk), 0o600))
				f := testdev.Must(os.Open(path))(t)
				defer func() { testdev.OK(t, f.Close()) }()
				synctest.Test(t, func(t *testing.T) {
					ctx, tr := t.Context(), tracker.New(tracker.HostBudget(int64(c.onHost*chunk)))
					link := sim.Link{Bandwidth: chunk * 1000}
					dev := sim.New(sim.Config{Timing: &sim.Timing{Upload: link, Download: link, Kernel: func(string, *device.Call) time.Duration { return 50 * time.Microsecond }}})
					testdev.Must(tr.Attach(dev, tracker.Budget(int64(c.onDevice*chunk))))(t)
					testdev.OK(t, tr.Host().SetBudget(ctx, int64(c.onHost*chunk)+tr.Host().Stats().Staging))
					buf := testdev.Must(tracker.RegisterFile[byte](tr, f, 0, c.chunks*chunk, tracker.ReadOnly()))(t)
					rt := testdev.Must(task.New(tr, task.Config{}))(t)
					k := task.NewProgram(device.Source{Go: map[string]device.Func{"use": func(*device.Call) error { return nil }}}).Kernel("use")
					var after []*task.Handle // keeps the loop's order; independent tasks may pass each other, which changes what is read
					eightPasses := func() int64 {
						before := tr.Disk().Stats().Downloaded
						for i := range 8 * c.chunks {
							lo := i % c.chunks * chunk
							args := []task.Arg{task.Data(buf.Read(lo, lo+chunk))}
							after = []*task.Handle{testdev.Must(rt.Submit(ctx, task.Task{Kernel: k, Global: [3]int{1}, Args: args, After: after}))(t)}
							if (i+1)%(queued*c.chunks) == 0 {
								testdev.OK(t, rt.Wait(ctx))
							}
						}
						return tr.Disk().Stats().Downloaded - before
					}
					eightPasses()
					got, least := eightPasses(), int64(8*(c.chunks-c.onDevice-c.onHost)*chunk)
					if got > least*115/100 {
						t.Errorf("read %d B, where %d is the least", got, least)
					}
					testdev.OK(t, rt.Close(ctx))
					testdev.OK(t, tr.Close(ctx))
				})
			})
		}
	}
}
