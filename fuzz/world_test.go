package fuzz

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/evict"
	"github.com/residency/residency/internal/disk/disktest"
	"github.com/residency/residency/pool"
	"github.com/residency/residency/tracker"
)

const (
	ample    = 64 << 20
	patience = 30 * time.Second // longer than any sound wait, so that a hang fails
)

type config struct {
	Devices      int
	Budget       int64
	LRU, NoCache bool
	Sim          sim.Config
	// Audit lets every command end within its operation, under an ample budget,
	// so that each byte that moves can be put down to one acquire.
	Audit bool
	// Debug must change no result and raise no false alarm.
	Debug bool
	// Patterns adds the long operations of patterns_test.go, and larger buffers.
	Patterns bool
	// Wide makes buffers of several pages, since homes are freed a page at a time.
	Wide bool
	// A crowd can share its buffers, or its budgets, with a neighbour.
	Guarded, SharedBudget bool
	// Its guarded buffers have their homes on the first device, outside the budget.
	OnDevice bool
	// BudgetDir is where a crowd finds the budgets that it shares with other crowds.
	BudgetDir string
	tier
}

func chooseConfig(c chooser) config {
	cfg := config{
		Devices: 1 + c(4), Budget: pick[int64](c, 1024, ample, 512, 2048, 700, ample), LRU: c.oneIn(2), NoCache: c.oneIn(3),
		Sim: sim.Config{Align: pick[int64](c, 16, 1, 64, 128), Peer: c.oneIn(2), Pinning: device.Pinning(c(3))},
	}
	if c.oneIn(4) {
		cfg.Sim.Shuffle = uint64(1 + c(200))
	}
	if cfg.Audit = cfg.Budget == ample && !c.oneIn(3); cfg.Budget != ample && c.oneIn(4) {
		cfg.Sim.MaxAlloc = pick[int64](c, 384, 300, 391)
	}
	cfg.Debug = !cfg.Audit && c.oneIn(4) // its downloads are no acquire's
	if c.oneIn(3) {
		cfg.Sim.Granularity = pick[int64](c, 256, 128, 512)
	}
	if cfg.Budget != ample && c.oneIn(4) {
		cfg.Sim.Capacity = smallCard
	}
	return cfg
}

func (c config) tracker() *tracker.Tracker {
	opts := c.hostOptions()
	if c.Debug {
		opts = append(opts, tracker.Debug(), tracker.Logger(slog.New(slog.DiscardHandler)))
	}
	return tracker.New(opts...)
}

func (c config) options() []tracker.MemoryOption {
	opts := []tracker.MemoryOption{tracker.Budget(c.Budget)}
	if c.LRU {
		opts = append(opts, tracker.Policy(evict.NewLRU()))
	}
	if c.NoCache {
		opts = append(opts, tracker.NoCache())
	}
	return opts
}

func (c config) sims() []device.Device {
	devs := make([]device.Device, c.Devices)
	for i := range devs {
		c.Sim.Name = fmt.Sprint("m", i+1)
		devs[i] = sim.New(c.Sim)
	}
	return devs
}

type reporter interface {
	Helper()
	Fatalf(string, ...any)
}

type memory struct {
	*tracker.Memory
	user
	index           int
	budget, highest int64
	card
	replaced atomic.Bool // by one of the racing teardowns that ended it
}

func (m *memory) bit() places { return 1 << m.index }

type buffer struct {
	*tracker.Buffer[byte]
	model
	xs                  []byte // nil unless it is a slice
	file                *file  // nil unless it is one
	onDisk              bool   // it is a file, or can be spilled
	readOnly, purgeable bool
	lossy               bool        // a crowd aborts and discards in it
	replaced            atomic.Bool // as for a memory
}

func (b *buffer) all() []int { return between(0, len(b.model)) }

// forgetHost allows the host to have dropped its copies, if b's home is elsewhere.
func (b *buffer) forgetHost() {
	if b.onDisk {
		b.each(b.all(), func(c *cell) { c.sure &^= onHost })
	}
}

// A world runs operations on a tracker and on the model, and compares the two.
type world struct {
	t      reporter
	choose chooser
	config
	ctx     context.Context // for the calls under test
	patient context.Context // for the test's own waits
	stop    func()
	faulty  bool // calls may fail for reasons that the model does not know
	fatal   bool // and a device may be lost

	tr     *tracker.Tracker
	mems   []*memory
	bufs   []*buffer
	open   []*set
	ranges []*heldRange
	holds  []*hold
	blocks []pool.Block
	jobs   []*job
	disk   disktest.Faulty
	serial int
	log    []string
}

func newWorld(t reporter, c chooser, cfg config, devs []device.Device) *world {
	w := &world{t: t, choose: c, config: cfg, tr: cfg.tracker()}
	w.patient, w.stop = context.WithTimeout(context.Background(), patience)
	w.ctx = w.patient
	w.mems = []*memory{{Memory: w.tr.Host()}}
	if cfg.HostRoom > 0 {
		w.mems[0].highest = cfg.hostBudget()
	}
	for i, dev := range devs {
		u, err := newUser(dev)
		w.ok(err)
		w.mems = append(w.mems, &memory{user: u, index: i + 1, highest: cfg.Budget})
		w.attach(w.mems[i+1])
	}
	w.register()
	return w
}

func (w *world) attach(m *memory) {
	var err error
	m.Memory, err = w.tr.Attach(m.dev, w.options()...)
	m.budget = w.Budget
	w.ok(err)
}

func (w *world) note(format string, args ...any) { w.log = append(w.log, fmt.Sprintf(format, args...)) }

func (w *world) fail(format string, args ...any) {
	w.t.Helper()
	w.t.Fatalf("%s\nwith %+v, after:\n\t%s", fmt.Sprintf(format, args...), w.config, strings.Join(w.log, "\n\t"))
}

func (w *world) ok(err error) {
	w.t.Helper()
	if err != nil {
		w.fail("unexpected error: %v", err)
	}
}

func isAny(err error, kinds ...error) bool {
	return slices.ContainsFunc(kinds, func(kind error) bool { return errors.Is(err, kind) })
}

// did reports whether err is nil. Any other has to be allowed, or a fault's.
func (w *world) did(err error, allowed ...error) bool {
	w.t.Helper()
	if err == nil {
		return true
	}
	w.note("  -> %v", err)
	// A fault may fail a call, but only the model excuses a loss.
	excused := w.faulty && isAny(err, sim.ErrInjected, device.ErrLost, context.Canceled) && !errors.As(err, new(*tracker.LostError))
	if !excused && !isAny(err, allowed...) && !w.excuses(err) {
		w.fail("got error %v, want none or one of %v", err, allowed)
	}
	return false
}

func (w *world) device() *memory { return pick(w.choose, w.mems[1:]...) }

func (w *world) memory() *memory { return w.mems[(1+w.choose(len(w.mems)))%len(w.mems)] }

func (w *world) buffer() *buffer { return pick(w.choose, w.bufs...) }

// noticeLosses allows the loss of whatever may have been on lost devices only.
func (w *world) noticeLosses() {
	for _, m := range w.mems[1:] {
		if m.dev.Err() == nil {
			continue
		}
		for _, b := range w.bufs {
			b.forgetHost()
			b.doubt(slices.DeleteFunc(b.all(), func(i int) bool { return (b.model[i].may|b.model[i].awaited)&m.bit() == 0 }))
		}
	}
}

// settle waits for the user's commands, and compares Where with the model.
func (w *world) settle() {
	w.finishJobs()
	for _, b := range w.bufs {
		extents, err := b.Where(0, b.Len())
		w.ok(err)
		w.noticeLosses()
		next := 0
		for _, e := range extents {
			if e.Lo != next || e.Hi <= e.Lo {
				w.fail("extents of b%d are not a partition: %v", b.ID(), extents)
			}
			next = e.Hi
			if !w.Debug { // there a write shows only once a goroutine has seen its event end
				w.compare(b, e)
			}
		}
		if next != b.Len() {
			w.fail("extents of b%d end early: %v", b.ID(), extents)
		}
	}
}

func (w *world) placesOf(e tracker.Extent) (in places) {
	for _, valid := range e.Valid {
		i := slices.IndexFunc(w.mems, func(m *memory) bool { return m.Memory == valid })
		if valid == w.tr.Disk() { // the model does not tell it from the host
			i = 0
		}
		if i < 0 {
			w.fail("%+v names a detached memory", e)
		}
		in |= 1 << i
	}
	return in
}

// where returns the places where the tracker has each byte of b.
func (w *world) where(b *buffer) (in []places) {
	extents, err := b.Where(0, b.Len())
	w.ok(err)
	for _, e := range extents {
		in = append(in, slices.Repeat([]places{w.placesOf(e)}, e.Hi-e.Lo)...)
	}
	return in
}

func (w *world) compare(b *buffer, e tracker.Extent) {
	in := w.placesOf(e)
	for i := e.Lo; i < e.Hi; i++ {
		c := b.model[i]
		switch {
		case c.writers > 0:
		case c.fate != unsure && e.Lost != (c.fate == lost),
			in&^(c.may|c.awaited|onHost) != 0,
			c.sure&onHost&^in != 0 && !b.onDisk,
			w.Audit && c.sure&^in != 0:
			w.fail("Where gives %+v for byte %d of b%d, which the model has as %+v", e, i, b.ID(), c)
		}
	}
}

// check holds after every operation.
func (w *world) check() {
	if w.Audit {
		w.settle()
	}
	w.ok(checkHost(w.tr, w.mems[0].highest, false))
	for _, m := range w.mems[1:] {
		if s := m.Stats(); s.Budget != m.budget {
			w.fail("m%d has a budget of %d, want %d", m.index, s.Budget, m.budget)
		}
		w.checkHolds(m)
		w.checkRoom(m)
		if m.sim == nil {
			continue
		}
		if v := m.sim.Violations(); len(v) > 0 {
			w.fail("violations: %v", v)
		}
		w.checkCard(m)
	}
}

// close reads everything back, ends the tracker, and looks for leaks.
func (w *world) close() {
	w.quiesce()
	w.settle()
	if w.choose.oneIn(2) {
		w.readBack()
	}
	w.freeLentBlocks()
	w.note("Close")
	w.end(w.tr.Close, w.bufs...)
	w.endHolds(func(*hold) bool { return true })
	w.finishJobs()
	w.ok(checkHost(w.tr, w.mems[0].highest, true))
	for _, m := range w.mems[1:] {
		w.leaveCard(m)
		if m.sim != nil {
			w.ok(leftOn(m.sim))
		}
	}
}

func leftOn(d *sim.Device) error {
	if c := d.Counters(); c.Allocated != 0 || c.Pinned != 0 || c.Queues != 0 {
		return fmt.Errorf("left on %s: %+v", d.Info().Name, c)
	}
	return errors.Join(d.Violations()...)
}

func (w *world) readBack() {
	for _, b := range w.bufs {
		w.readBackOf(b)
	}
}

// readBackOf reads each run of b's bytes with one fate on the host.
func (w *world) readBackOf(b *buffer) {
	for lo, hi := 0, 0; lo < b.Len(); lo = hi {
		for hi < b.Len() && b.model[hi].fate == b.model[lo].fate {
			hi++
		}
		if s := w.acquire([]*access{plain(w.mems[0], b, read, lo, hi)}); s != nil {
			w.finish(s, release)
		}
	}
}

// end repeats a teardown of bufs until it is complete, and checks their slices.
func (w *world) end(teardown func(context.Context) error, bufs ...*buffer) {
	err := teardown(w.ctx)
	if !errors.Is(err, tracker.ErrLost) && !w.did(err) {
		err = teardown(w.patient)
	}
	w.noticeLosses()
	w.checkReport(err, bufs...)
	for _, b := range bufs {
		stored, bad := b.stored()
		w.ok(errors.Join(bad, b.closeFile()))
		for i, got := range stored {
			c := b.model[i]
			if got != c.value && (c.fate == sound || c.fate == unsure && !b.purgeable && err == nil) {
				w.fail("the teardown gave %v and left %#x in byte %d of b%d, which the model has as %+v", err, got, i, b.ID(), c)
			}
		}
	}
}

// checkReport holds the result of a flush or a teardown to the losses that nobody asked for.
func (w *world) checkReport(err error, bufs ...*buffer) {
	var may, must bool
	for _, b := range bufs {
		may = may || b.any(b.all(), func(c *cell) bool { return c.fate != sound && (c.accident || c.givenUp || w.faulty) })
		must = must || !b.purgeable && b.any(b.all(), func(c *cell) bool { return c.accident })
	}
	if err == nil && must || err != nil && (!may || !errors.Is(err, tracker.ErrLost)) {
		w.fail("the call gave %v; a loss may be reported: %t, must be: %t", err, may, must)
	}
}
