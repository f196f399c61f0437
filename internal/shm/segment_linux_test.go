package shm

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/prometheus/procfs"

	"github.com/residency/residency/internal/testdev"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var small = Header{Kind: Feed, Size: 4096}

func somePath(t *testing.T) Path { return testdev.Must(Locate(t.TempDir(), "x"))(t) }

func seated(t *testing.T, p Path, clean func(int)) *Segment {
	t.Helper()
	s := testdev.Must(p.Ensure(t.Context(), small))(t)
	testdev.OK(t, s.Sit(nil, clean))
	return s
}

func ignore(int) {}

func wantFiles(t *testing.T, p Path, n int) {
	t.Helper()
	if got := testdev.Must(os.ReadDir(filepath.Dir(string(p))))(t); len(got) != n {
		t.Errorf("the directory has %v, want %d files", got, n)
	}
}

func TestNamesStayInTheirDirectory(t *testing.T) {
	for _, name := range []string{"", ".", "..", "../x", "a/b", "a/../../b", "/x", "a\x00b", "a b", "é", ".x", strings.Repeat("x", 201)} {
		_, err := Locate("/dir", name)
		testdev.Is(t, name, err, ErrName)
	}
	for _, name := range []string{"a", "A-b_c.9", "a..b", strings.Repeat("x", 200)} {
		if p := testdev.Must(Locate("/dir", name))(t); filepath.Dir(string(p)) != "/dir" {
			t.Errorf("%q is at %s", name, p)
		}
	}
}

func TestOnlyPrivatePlainFilesAreUsed(t *testing.T) {
	for name, plant := range map[string]func(t *testing.T, sound, at string) error{
		"link":          func(_ *testing.T, sound, at string) error { return os.Symlink(sound, at) },
		"dangling link": func(_ *testing.T, sound, at string) error { return os.Symlink(sound+"-new", at) },
		"directory":     func(_ *testing.T, _, at string) error { return os.Mkdir(at, 0o700) },
		"pipe":          func(_ *testing.T, _, at string) error { return unix.Mkfifo(at, 0o600) },
		"readable by all": func(_ *testing.T, sound, at string) error {
			return errors.Join(os.Link(sound, at), os.Chmod(at, 0o644))
		},
		"another user's": func(t *testing.T, sound, at string) error {
			if err := os.Chown(sound, os.Geteuid()+1, -1); err != nil {
				t.Skip(err)
			}
			return os.Link(sound, at)
		},
	} {
		t.Run(name, func(t *testing.T) {
			ctx, sound, p := t.Context(), somePath(t), somePath(t)
			s := seated(t, sound, ignore)
			defer func() { testdev.OK(t, s.Close()) }()
			if mode := testdev.Must(os.Stat(string(sound)))(t).Mode(); mode != 0o600 {
				t.Errorf("a new segment has mode %v", mode)
			}
			testdev.OK(t, plant(t, string(sound), string(p)))

			_, err := p.Ensure(ctx, small)
			testdev.Is(t, "Ensure", err, fs.ErrPermission)
			testdev.Is(t, "Remove", p.Remove(ctx), fs.ErrPermission)
			d := testdev.Must(p.Draft(ctx, small, small.Size))(t)
			testdev.Is(t, "replacing", d.Publish(ctx, p, true), fs.ErrPermission)
			testdev.OK(t, errors.Join(d.Close(), Sweep(filepath.Dir(string(p)))))
			wantFiles(t, p, 1)
			wantFiles(t, sound, 1)
		})
	}
}

func TestSweepTakesOnlyWhatNobodyHolds(t *testing.T) {
	dir := t.TempDir()
	at := func(name string) Path { return testdev.Must(Locate(dir, name))(t) }
	live, liveDraft := seated(t, at("live"), ignore), testdev.Must(at("x").Draft(t.Context(), small, small.Size))(t)
	testdev.OK(t, seated(t, at("dead"), ignore).Abandon())
	testdev.OK(t, testdev.Must(at("x").Draft(t.Context(), small, small.Size))(t).Abandon())
	testdev.OK(t, os.WriteFile(string(at("foreign")), []byte("something else"), 0o600))
	testdev.OK(t, os.WriteFile(filepath.Join(dir, "unrelated"), small.encode(), 0o600))
	wantFiles(t, at("x"), 6)
	testdev.OK(t, Sweep(dir))
	wantFiles(t, at("x"), 4)
	testdev.OK(t, errors.Join(live.Close(), liveDraft.Close()))
	wantFiles(t, at("x"), 2)
}

func TestClosingLeavesASuccessorItsName(t *testing.T) {
	p := somePath(t)
	old := seated(t, p, ignore)
	testdev.OK(t, p.Remove(t.Context()))
	successor := seated(t, p, ignore)
	testdev.OK(t, errors.Join(old.Unlink(t.Context()), old.Close()))
	wantFiles(t, p, 1)
	testdev.OK(t, successor.Close())
	wantFiles(t, p, 0)
}

// Two live segments under one name would be two budgets for one device.
func TestRacingHandlesAgreeOnOneSegment(t *testing.T) {
	p := somePath(t)
	var mu sync.Mutex
	holders := 0 // guarded by mu, as is the segment's count of them
	count := func(s *Segment, by int) {
		mu.Lock()
		defer mu.Unlock()
		holders += by
		if got := int(s.Word(Body).Add(uint64(by))); got != holders {
			t.Errorf("the segment has %d holders of %d", got, holders)
		}
	}
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() {
			for range 200 {
				s, err := p.Ensure(t.Context(), small)
				if err == nil {
					count(s, 1)
					err = Sweep(filepath.Dir(string(p)))
					count(s, -1)
					err = errors.Join(err, s.Close())
				}
				if err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	wg.Wait()
	wantFiles(t, p, 0)
}

func TestAStoppedReclaimerDelaysUntilTheContextEnds(t *testing.T) {
	p := somePath(t)
	testdev.OK(t, seated(t, p, ignore).Abandon())
	reclaimer := testdev.Must(p.open())(t)
	testdev.Must(setLock(reclaimer, exclusive, holdLock, 2))(t)
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	_, err := p.Open(ctx)
	testdev.Is(t, "Open", err, context.DeadlineExceeded)
	testdev.Is(t, "Remove", p.Remove(ctx), context.DeadlineExceeded)

	testdev.OK(t, reclaimer.Close())
	_, err = p.Open(t.Context())
	testdev.Is(t, "Open after its death", err, fs.ErrNotExist)
	wantFiles(t, p, 0)
}

func TestSeats(t *testing.T) {
	p := somePath(t)
	var cleaned []int
	var all []*Segment
	for range Seats {
		all = append(all, seated(t, p, func(seat int) { cleaned = append(cleaned, seat) }))
	}
	extra := testdev.Must(p.Open(t.Context()))(t)
	testdev.Is(t, "one too many", extra.Sit(nil, ignore), ErrCrowded)
	testdev.OK(t, extra.Close())

	if all[0].Reap(0) || all[0].Reap(63) {
		t.Error("a living member was reaped")
	}
	testdev.OK(t, all[63].Abandon())
	if !all[0].Reap(63) || !all[1].Reap(63) || !slices.Equal(cleaned, []int{63}) {
		t.Errorf("after a death, cleaned %v", cleaned)
	}
	all[63] = seated(t, p, ignore)
	for _, s := range all {
		testdev.OK(t, s.Close())
	}
	wantFiles(t, p, 0)
}

// Sleep has no timer, so only the bell can end these waits.
func TestRingIsNeverMissed(t *testing.T) {
	p := somePath(t)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var wg sync.WaitGroup
	for side, s := range []*Segment{seated(t, p, ignore), seated(t, p, ignore)} {
		wg.Go(func() {
			var err error
			for turn := uint64(side); turn < 2000 && err == nil; turn += 2 {
				err = s.Await(ctx, func() Verdict {
					if s.Word(Body).Load() == turn {
						return Done
					}
					return Sleep
				})
				s.Word(Body).Add(1)
				s.Ring()
			}
			if err = errors.Join(err, ctx.Err(), s.Close()); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
}

func TestWaitersShareAThreadAndEndWithTheirContextOrHandle(t *testing.T) {
	const n = 500
	s := seated(t, somePath(t), ignore)
	threads := pprof.Lookup("threadcreate").Count()
	ctx, cancel := context.WithCancel(t.Context())
	var looked sync.WaitGroup
	ended := make(chan error)
	for _, ctx := range []context.Context{ctx, t.Context()} {
		for range n {
			looked.Add(1)
			var looks atomic.Int32
			go func() {
				ended <- s.Await(ctx, func() Verdict {
					if looks.Add(1) == 2 { // so it has slept
						looked.Done()
					}
					return Patrol
				})
			}()
		}
	}
	looked.Wait()
	if more := pprof.Lookup("threadcreate").Count() - threads; more > n/2 {
		t.Errorf("%d waiters took %d threads", 2*n, more)
	}
	cancel()
	for range n {
		testdev.Is(t, "cancelled", <-ended, context.Canceled)
	}
	testdev.OK(t, s.Close())
	for range n {
		testdev.Is(t, "closed", <-ended, ErrClosed)
	}
}

func TestANameIsNeverMissingWhileItIsReplaced(t *testing.T) {
	p := somePath(t)
	s := seated(t, p, ignore)
	var done atomic.Bool
	var wg sync.WaitGroup
	defer wg.Wait()
	defer done.Store(true)
	t.Cleanup(func() { testdev.OK(t, s.Close()) })
	wg.Go(func() {
		for !done.Load() {
			opened, err := p.Open(t.Context())
			if err == nil {
				err = opened.Close()
			}
			if err != nil {
				t.Error(err)
				return
			}
		}
	})
	for range 500 {
		old := s
		s = testdev.Must(p.Draft(t.Context(), small, small.Size))(t)
		testdev.OK(t, errors.Join(s.Publish(t.Context(), p, true), old.Close()))
	}
}

func TestASeatStaysWhileItsOwnerLingers(t *testing.T) {
	path := testdev.Must(Locate(t.TempDir(), "x"))(t)
	lingers := true
	join := func() *Segment {
		s := testdev.Must(path.Ensure(t.Context(), Header{Kind: Feed, Size: 4096}))(t)
		s.Lingers = func(int) bool { return lingers }
		testdev.OK(t, s.Sit(nil, func(int) {}))
		return s
	}
	dead, first := join(), join()
	testdev.OK(t, dead.Abandon())
	second := join()
	if first.Reap(0) || second.Seat() == 0 {
		t.Error("the seat was taken too soon")
	}
	if lingers = false; !first.Reap(0) {
		t.Error("the seat stays")
	}
	testdev.OK(t, errors.Join(first.Close(), second.Close()))
}

func TestOnlyADyingProcessIsEnding(t *testing.T) {
	self, _, err := Self()
	testdev.OK(t, err)
	child := exec.Command("true")
	testdev.OK(t, child.Start())
	testdev.OK(t, unix.Waitid(unix.P_PID, child.Process.Pid, nil, unix.WEXITED|unix.WNOWAIT, nil))
	stat := testdev.Must(testdev.Must(procfs.NewProc(child.Process.Pid))(t).Stat())(t)
	zombie := Process{ID: uint64(stat.PID), Start: stat.Starttime}
	if self.Ending() || zombie.Ending() || child.Wait() != nil || zombie.Ending() {
		t.Error("a process that lives, or has ended, would keep its seat")
	}
}
