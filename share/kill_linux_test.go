package share_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/share"
	"github.com/residency/residency/tracker"
)

const (
	victims    = 3
	killWords  = 5000
	killBudget = 16 * kib // less than the buffer, so victims die evicting for each other too
)

// An oracle is plain shared memory, which package share knows nothing of.
type oracle struct {
	// truth is changed under the same leases as the buffer. Wherever a read
	// succeeds, the two are equal.
	truth [killWords]uint32
	// intent is what each victim is about to write or has just written, which is
	// all that its death may lose. It is in force while armed.
	intent [victims]selection
	armed  [victims]bool
}

func mapOracle(dir string) (*oracle, []byte) {
	f := must(os.OpenFile(filepath.Join(dir, "oracle"), os.O_RDWR|os.O_CREATE, 0o600))
	size := int(unsafe.Sizeof(oracle{}))
	check(f.Truncate(int64(size)))
	mem := must(syscall.Mmap(int(f.Fd()), 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED))
	check(f.Close())
	return (*oracle)(unsafe.Pointer(&mem[0])), mem
}

// A checker uses the buffer, and compares all that it reads with the oracle.
type checker struct {
	*oracle
	ctx context.Context
	dev *sim.Device
	buf *tracker.Buffer[uint32]
	rng *rand.Rand
}

func (c *checker) use(m *tracker.Memory, s selection, read, write bool) error {
	access := s.of(c.buf).ReadWrite()
	if !write {
		access = s.of(c.buf).Read()
	} else if !read {
		access = s.of(c.buf).Write()
	}
	l, err := m.Acquire(c.ctx, access)
	if err != nil {
		return err
	}
	defer l.Release()
	xs, stamp := wordsOf(c.dev, c.buf, l), c.rng.Uint32()
	s.each(func(i int) {
		if read && xs[i-s.lo] != c.truth[i] {
			err = fmt.Errorf("element %d on %v is %#x, want %#x", i, m, xs[i-s.lo], c.truth[i])
		}
		if write {
			xs[i-s.lo], c.truth[i] = stamp+uint32(i), stamp+uint32(i)
		}
	})
	return err
}

// killSetting returns the budget, and the option that says where the buffer's home is.
func killSetting() (budget int64, home func(*tracker.Memory) share.Option) {
	if os.Getenv(homeVariable) == "" {
		return killBudget, func(*tracker.Memory) share.Option { return nil }
	}
	return killBudget + 4*killWords + 128, share.OnDevice
}

func victim(s *stage) {
	budget, home := killSetting()
	o, _ := mapOracle(s.dir)
	c, me := &checker{oracle: o, ctx: s.ctx, dev: s.dev, rng: rand.New(rand.NewPCG(uint64(s.id), 1))}, s.id%victims
	ready := sync.OnceFunc(func() { fmt.Println("ready") })
	if s.id%4 == 0 {
		ready() // to die while it joins
	}
	for {
		mems := []*tracker.Memory{s.tr.Host(), must(share.Attach(s.ctx, s.tr, s.dev, "budget", budget, s.in))}
		c.buf = must(share.Open[uint32](s.ctx, s.tr, "buffer", s.in, home(mems[1])))
		ready()
		for range c.rng.IntN(400) {
			sel, how := someSelection(c.rng, killWords), c.rng.IntN(3)
			o.intent[me] = sel
			o.armed[me] = how != 0
			if err := c.use(mems[c.rng.IntN(2)], sel, how != 2, how != 0); !errors.Is(err, tracker.ErrLost) {
				check(err)
			}
			o.armed[me] = false
		}
		check(errors.Join(c.buf.Unregister(s.ctx), mems[1].Detach(s.ctx)))
		check(must(share.Publish(s.ctx, "feed", s.in, share.Replace())).Close())
	}
}

func TestKillsAtRandomMomentsLeaveNoHangAndNoWrongByte(t *testing.T) {
	t.Run("in the segment", testKills)
	t.Setenv(homeVariable, "sim")
	t.Run("on a device", testKills)
}

func testKills(t *testing.T) {
	w := newWorld(t)
	budget, home := killSetting()
	p := w.peer(budget)
	o, mem := mapOracle(w.dir)
	c := &checker{oracle: o, ctx: w.ctx, dev: p.dev, rng: rand.New(rand.NewPCG(4, 4))}
	c.buf = testdev.Must(share.Create[uint32](w.ctx, p.tr, "buffer", killWords, w.in, home(p.gpu)))(t)
	var running [victims]*child
	for id := range running {
		running[id] = w.startAs("victim", id)
	}
	const kills, piece = 200, 500
	losses := 0
	for id := range kills {
		me := id % victims
		running[me].await()
		time.Sleep(time.Duration(c.rng.IntN(2000)) * time.Microsecond)
		running[me].kill()
		if o.armed[me] {
			if err := c.use(p.host, o.intent[me], true, false); errors.Is(err, tracker.ErrLost) {
				losses++
			} else {
				w.ok(err)
			}
			w.ok(c.use(p.gpu, o.intent[me], false, true))
			o.armed[me] = false
		}
		if id+victims < kills {
			running[me] = w.startAs("victim", id+victims)
		}
		for lo := 0; lo < killWords; lo += piece {
			w.ok(c.use([]*tracker.Memory{p.host, p.gpu}[c.rng.IntN(2)], selection{lo: lo, width: piece, count: 1}, true, false))
		}
	}
	if t.Logf("%d of %d kills lost bytes", losses, kills); losses == 0 {
		t.Error("no kill met a write")
	}
	w.ok(try(w.ctx, p.gpu, p.private(killBudget).Read(0, killBudget))) // the whole budget has returned
	w.ok(errors.Join(syscall.Munmap(mem), os.Remove(filepath.Join(w.dir, "oracle")), share.Reclaim(w.in)))
}
