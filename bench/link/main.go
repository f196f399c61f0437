// Link measures copies through the tracker beside the raw driver, on one device,
// and checks every byte that it moves.
//
//	go run ./bench/link -backend cuda
//
// Each figure is the median of several runs, with the two sides in alternation.
// With -only gather it measures just scattered rows and a column, whose raw side is
// the packing and copying without the tracker.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/tracker"
)

const mib = 1 << 20

// A rig is one device, reached both ways.
type rig struct {
	ctx  context.Context
	dev  device.Device
	raw  raw
	mem  device.Mem // the raw side's, of size bytes
	size int
	runs int

	generation uint32 // of the data last written
}

func main() {
	backend := flag.String("backend", "opencl", "opencl or cuda")
	size := flag.Int("mib", 1024, "size of the large copies, a multiple of 64")
	runs := flag.Int("runs", 5, "runs for each median")
	only := flag.String("only", "", "run the rows that match this expression, such as gather")
	profile := flag.String("cpuprofile", "", "write a CPU profile to this file")
	flag.Parse()
	log.SetFlags(0)
	filter, err := regexp.Compile(*only)
	must(err)
	if *size < 64 || *size%64 != 0 || *runs < 1 {
		log.Fatal("link: -mib must be a positive multiple of 64, and -runs positive")
	}
	r := &rig{ctx: context.Background(), size: *size * mib, runs: *runs}
	r.dev, r.mem, r.raw = open(*backend, int64(r.size))
	fmt.Printf("%s through %s, %d cores, %d MiB\n", r.dev.Info().Name, *backend, runtime.NumCPU(), *size)
	if *profile != "" {
		defer startProfile(*profile)()
	}
	for _, row := range []struct {
		name string
		run  func()
	}{
		{"plain", r.plain}, {"pinned", r.pinned}, {"stream", r.stream}, {"small", r.small}, {"sizes", r.sizes}, {"tile", r.tile},
		{"gather rows", r.rows}, {"gather column", r.column}, {"index", r.byIndex},
	} {
		if filter.MatchString(row.name) {
			row.run()
			runtime.GC()
		}
	}
	must(r.dev.Close())
}

func startProfile(path string) (stop func()) {
	f := get(os.Create(path))
	must(pprof.StartCPUProfile(f))
	return func() {
		pprof.StopCPUProfile()
		must(f.Close())
	}
}

func must(err error) {
	if err != nil {
		log.Fatal("link: ", err)
	}
}

func get[T any](v T, err error) T {
	must(err)
	return v
}

// attach returns a new tracker's memory for the device, and a function to close it.
func (r *rig) attach(opts ...tracker.MemoryOption) (*tracker.Tracker, *tracker.Memory, func()) {
	t := tracker.New()
	return t, get(t.Attach(r.dev, opts...)), func() { must(t.Close(r.ctx)) }
}

func (r *rig) touch(m *tracker.Memory, a tracker.Access) { get(m.Acquire(r.ctx, a)).Release() }

// samples are the times of repeated runs.
type samples []time.Duration

func (s *samples) time(f func()) {
	start := time.Now()
	f()
	*s = append(*s, time.Since(start))
}

func (s samples) median() time.Duration { return slices.Sorted(slices.Values(s))[len(s)/2] }

func reportRate(name string, bytes int, ours, raw samples) {
	rate := func(s samples) float64 { return float64(bytes) / float64(s.median()) }
	fmt.Printf("%-44s %7.1f GB/s   raw %7.1f GB/s   %.2f× the rate\n", name, rate(ours), rate(raw), rate(ours)/rate(raw))
}

func reportTime(name string, ours, raw samples) {
	us := func(s samples) float64 { return float64(s.median()) / 1e3 }
	fmt.Printf("%-44s %7.1f µs     raw %7.1f µs     %.2f× the time\n", name, us(ours), us(raw), us(ours)/us(raw))
}

// word is what the i-th element holds in a given generation of the data.
func word(i int, generation uint32) uint32 { return uint32(i)*2654435761 + generation }

func fill(xs []uint32, generation uint32) []uint32 {
	for i := range xs {
		xs[i] = word(i, generation)
	}
	return xs
}

func verify(xs []uint32, generation uint32) {
	for i, x := range xs {
		if x != word(i, generation) {
			must(errors.New("wrong bytes from element " + fmt.Sprint(i)))
		}
	}
}
