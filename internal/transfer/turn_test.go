package transfer

import (
	"context"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
)

const mib = 1 << 20

var pcie = sim.Link{Latency: 5 * time.Microsecond, Bandwidth: 50e9}

// hollow is a timed sim that copies a thousandth of each copy, over a link as much slower.
// So its times are those of the whole copies, and a test can move gibibytes.
type hollow struct{ *sim.Device }

type hollowQueue struct{ device.Queue }

const shrink = 1024

func (h hollow) NewQueue(c device.QueueConfig) (device.Queue, error) {
	q, err := h.Device.NewQueue(c)
	return hollowQueue{q}, err
}

func (q hollowQueue) Copy(c device.Copy) (device.Event, error) {
	c.Width, c.Rows = c.Width*max(c.Rows, 1)/shrink, 1
	c.Dst.Offset, c.Src.Offset = c.Dst.Offset/shrink, c.Src.Offset/shrink
	return q.Queue.Copy(c)
}

// A race is calls on one link, in a bubble.
type race struct {
	*rig
	began time.Time
	wg    sync.WaitGroup
}

// source is the host's end of every upload. Nothing writes it.
var source = make([]byte, 64*mib)

// timed runs f in a bubble, with four cores and four stages.
func timed(t *testing.T, f func(*race)) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	synctest.Test(t, func(t *testing.T) {
		link := sim.Link{Latency: pcie.Latency, Bandwidth: pcie.Bandwidth / shrink}
		dev := sim.New(sim.Config{Pinning: device.PinHost, Timing: &sim.Timing{Upload: link, Download: link}})
		r := &race{rig: newRig(t, hollow{dev}, 4*stageSize, true), began: time.Now()}
		r.sim = dev
		r.Warm(4 * stageSize)
		f(r)
		r.wg.Wait()
	})
}

// A job is a call to make. Its time is from the start of the race, once the call has ended.
type job struct {
	direction direction
	size      int64
	pinned    bool
	turn      uint64
	ended     time.Duration
}

// start makes the call, and returns when it can get no further without time passing.
func (r *race) start(j job) *job {
	mem := testdev.Must(r.dev.Alloc(device.Allocation{Size: max(j.size/shrink, 1)}))(r)
	host, transfer := source, r.Upload
	if j.direction == down {
		host, transfer = make([]byte, j.size), r.Download
	}
	r.wg.Go(func() {
		if err := transfer(context.Background(), []Part{{Mem: mem, Host: Host{Bytes: host, Pinned: j.pinned}, Rect: Rect{Width: j.size, Rows: 1}}}, j.turn); err != nil {
			r.Error(err)
		}
		j.ended = time.Since(r.began)
		if err := r.dev.Free(mem); err != nil {
			r.Error(err)
		}
	})
	synctest.Wait()
	return &j
}

// stream starts n calls like j, with turns from j's on.
func (r *race) stream(j job, n int) (jobs []*job) {
	for range n {
		jobs = append(jobs, r.start(j))
		j.turn++
	}
	return jobs
}

func (r *race) endsBy(what string, j *job, limit time.Duration) {
	r.Helper()
	if j.ended == 0 || j.ended > limit {
		r.Errorf("%s (turn %d) ended at %v, want by %v", what, j.turn, j.ended, limit)
	}
}

func TestWaitingCallsEndInTurnAndTheLinkNeverIdles(t *testing.T) {
	for name, c := range map[string]struct {
		job
		atOnce int // calls that find room, whatever their turn
		slack  int // later calls that pack on the other cores meanwhile, and so share the link
	}{
		"small":           {job{direction: up, size: 4096}, maxQueues, 0},
		"pinned 1 MiB":    {job{direction: up, size: mib, pinned: true}, maxQueues, 0},
		"pinned 16 MiB":   {job{direction: up, size: 16 * mib, pinned: true}, 2, 0},
		"pinned 64 MiB":   {job{direction: up, size: 64 * mib, pinned: true}, 1, 0},
		"staged 4 MiB":    {job{direction: up, size: 4 * mib}, 1, 1},
		"staged download": {job{direction: down, size: 2 * mib}, 1, 3},
	} {
		t.Run(name, func(t *testing.T) {
			timed(t, func(r *race) {
				const n = 20
				jobs := r.stream(c.job, c.atOnce)
				waiting := make([]*job, n)
				for _, i := range rand.New(rand.NewPCG(5, 6)).Perm(n) {
					j := c.job
					j.turn = uint64(100 + i)
					waiting[i] = r.start(j)
				}
				r.wg.Wait()
				counters := r.sim.Counters()
				busy := counters.UploadTime + counters.DownloadTime
				if took := time.Since(r.began); took != busy {
					t.Errorf("the link was busy for %v of %v", busy, took)
				}
				all := time.Duration(len(jobs) + n)
				for i, j := range waiting {
					r.endsBy("a call", j, busy*time.Duration(c.atOnce+i+1+c.slack)/all+pcie.Latency*8)
				}
			})
		})
	}
}

func TestPinnedAndStagedCallsShareOneOrder(t *testing.T) {
	for _, pinnedFirst := range []bool{true, false} {
		timed(t, func(r *race) {
			first := r.stream(job{direction: up, size: 16 * mib, pinned: pinnedFirst, turn: 1}, 4)
			r.stream(job{direction: up, size: 16 * mib, pinned: !pinnedFirst, turn: 5}, 4)
			r.wg.Wait()
			r.endsBy("the last of the first kind", first[3], pcie.Time(6*16*mib))
		})
	}
}

func TestAnUrgentCallWaitsOnlyForThePiecesInFlight(t *testing.T) {
	for name, c := range map[string]struct {
		bulk, urgent job
		ahead        int64 // bytes that may cross before the urgent call ends
	}{
		"small behind pinned":  {job{pinned: true}, job{size: 4096}, 2 * maxDirect},
		"small behind staged":  {job{}, job{size: 4096}, 4 * stageSize},
		"pinned behind pinned": {job{pinned: true}, job{size: 16 * mib, pinned: true}, 2 * maxDirect},
		"staged behind staged": {job{}, job{size: 4 * mib}, 8 * stageSize},
		"pinned behind staged": {job{}, job{size: 16 * mib, pinned: true}, 8 * stageSize},
	} {
		t.Run(name, func(t *testing.T) {
			timed(t, func(r *race) {
				c.bulk.direction, c.bulk.size, c.bulk.turn, c.urgent.direction = up, 64*mib, 1, up
				r.stream(c.bulk, 2)
				urgent := r.start(c.urgent)
				r.wg.Wait()
				r.endsBy("the urgent call", urgent, pcie.Time(c.ahead+c.urgent.size)+20*pcie.Latency)
			})
		})
	}
}

func TestALongPinnedCallGivesWayBetweenItsPieces(t *testing.T) {
	timed(t, func(r *race) {
		long := r.start(job{direction: up, size: 1024 * mib, pinned: true, turn: 2})
		sooner := r.start(job{direction: up, size: 256 * mib, pinned: true, turn: 1})
		later := r.start(job{direction: up, size: 256 * mib, pinned: true, turn: 3})
		r.wg.Wait()
		piece := pcie.Time(maxDirect)
		r.endsBy("the sooner call", sooner, (2+8+1)*piece)
		r.endsBy("the long call", long, (8+32+1)*piece)
		r.endsBy("the later call", later, (8+32+8)*piece)
	})
}

func TestHelpersThatLackStagesDoNotKeepAnUrgentCallOut(t *testing.T) {
	timed(t, func(r *race) {
		for range 3 {
			defer r.staging.put(r.staging.get(call{direction: down}, nil))
		}
		r.start(job{direction: up, size: 64 * mib, turn: 1})
		urgent := r.start(job{direction: up, size: mib, pinned: true})
		r.wg.Wait()
		r.endsBy("the urgent call", urgent, 4*pcie.Time(stageSize/2))
	})
}

func TestCallsOfTurnZeroDoNotStarveTheOthers(t *testing.T) {
	timed(t, func(r *race) {
		tile := job{direction: up, size: 16 * mib, pinned: true}
		r.stream(tile, 2)
		numbered := r.start(job{direction: up, size: tile.size, pinned: true, turn: 7})
		for range 3 * maxOvertakes {
			r.start(tile)
		}
		r.wg.Wait()
		if want := (2 + maxOvertakes + 1) * pcie.Time(tile.size); numbered.ended != want {
			t.Errorf("it ended at %v, want %v", numbered.ended, want)
		}
	})
}

func TestStalledCallsDoNotStopTheOthers(t *testing.T) {
	timed(t, func(r *race) {
		gate := r.sim.Stall(sim.Upload)
		defer gate.Resume()
		r.stream(job{direction: up, size: 16 * mib, pinned: true, turn: 1}, maxQueues+2)
		for want := 2; want <= maxQueues; want += 2 {
			if got := gate.Held(); got != want {
				t.Errorf("%d calls reached the device after %v, want %d", got, time.Since(r.began), want)
			}
			time.Sleep(patience)
			synctest.Wait()
		}
		r.start(job{direction: up, size: 4096})
		if got := gate.Held(); got != maxQueues+1 {
			t.Errorf("a small call waited for the queues of bulk: %d reached the device", got)
		}
		gate.Resume()
		r.wg.Wait()
		if used := r.up.window.used; used != 0 {
			t.Errorf("the idle window counts %d", used)
		}
	})
}

func TestWriteBacksGetStagesDuringAFloodOfUploads(t *testing.T) {
	timed(t, func(r *race) {
		r.stream(job{direction: up, size: 64 * mib, turn: 1}, 2)
		back := r.start(job{direction: down, size: 16 * mib, turn: 1000})
		r.wg.Wait()
		r.endsBy("the write-back", back, pcie.Time(4*stageSize+16*mib)+20*pcie.Latency)
	})
}

func TestWriteBacksGoWithoutTheStagesOfStalledUploads(t *testing.T) {
	timed(t, func(r *race) {
		gate := r.sim.Stall(sim.Upload)
		r.start(job{direction: up, size: 16 * mib})
		back := r.start(job{direction: down, size: 4 * mib})
		time.Sleep(2 * patience)
		gate.Resume()
		r.wg.Wait()
		r.endsBy("the write-back", back, patience+pcie.Time(4*mib))
	})
}

func TestShedSendsThoseWhoWaitForAStageToTheDriver(t *testing.T) {
	timed(t, func(r *race) {
		gate := r.sim.Stall(sim.Upload)
		r.start(job{direction: up, size: 16 * mib})
		back := r.start(job{direction: down, size: 4 * mib})
		time.AfterFunc(patience/2, gate.Resume)
		testdev.OK(r, r.Shed(r.Context()))
		r.wg.Wait()
		r.endsBy("the write-back", back, pcie.Time(4*mib))
	})
}

func TestCallsAmongManyTakeFewerGoroutinesAndLargerPieces(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(16))
	for _, c := range []struct {
		bytes, calls, workers, piece int64
	}{
		{4 * mib, 1, 8, mib / 2},
		{4 * mib, 2, 4, mib},
		{4 * mib, 100, 2, mib},
		{8 * mib, 100, 4, mib},
		{16 * mib, 100, 4, 2 * mib},
		{64 * mib, 100, 16, 2 * mib},
	} {
		got := newCrew(c.bytes, c.bytes, 16, c.calls, false)
		if want := (crew{int(c.workers), windowSize / 16, c.piece}); got != want {
			t.Errorf("%d B among %d calls: %+v, want %+v", c.bytes, c.calls, got, want)
		}
	}
}

func TestLongDirectCopiesKeepTheirBytesAndReportFailures(t *testing.T) {
	r := simRig(t, device.PinHost)
	parts := slices.Concat(r.column(33, mib, mib+3, true), r.rows(1, 100, 100, true))
	r.roundTrip(parts, 3)
	r.sim.Fail(sim.Fault{Ops: sim.Upload, Skip: 1, Late: true})
	testdev.Is(t, "upload", r.Upload(context.Background(), parts, 0), sim.ErrInjected)
	if used := r.up.window.used; used != 0 {
		t.Errorf("the idle window counts %d", used)
	}
}

func TestRacingCallsOfEveryKindKeepTheirBytes(t *testing.T) {
	for _, staging := range []int64{0, stageSize, 3 * stageSize} {
		r := newRig(t, sim.New(sim.Config{Pinning: device.PinHost}), staging, true)
		var wg sync.WaitGroup
		for i := range uint64(12) {
			parts := [](func() []Part){
				func() []Part { return r.rows(1, minStaged, minStaged, false) },
				func() []Part { return r.rows(1, 2*maxSmall, 2*maxSmall, true) },
				func() []Part { return r.column(1<<15, 8, 9, false) },
			}[i%3]()
			wg.Go(func() {
				want := slices.Clone(parts[0].Host.Bytes)
				for range 2 {
					testdev.OK(t, r.Upload(context.Background(), parts, i%4))
					model(parts[0].Host.Bytes, make([]byte, len(want)), reversed(parts)[0].Rect)
					testdev.OK(t, r.Download(context.Background(), reversed(parts), i%5))
				}
				testdev.Same(t, parts[0].Host.Bytes, want)
			})
		}
		testdev.OK(t, r.Shed(t.Context()))
		wg.Wait()
		if left := []int64{r.up.window.used, r.down.window.used, int64(r.staging.up.held), int64(r.staging.down.held)}; !slices.Equal(left, make([]int64, 4)) {
			t.Errorf("the idle link counts %v", left)
		}
	}
}
