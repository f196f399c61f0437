package fuzz

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"

	"github.com/residency/residency/internal/engine"

	"github.com/residency/residency/evict"
	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/internal/disk/disktest"
	"github.com/residency/residency/tracker"
)

// This file has what the model and the crowd need for buffers whose home is on disk.

// A tier says what lies below the devices. Its zero value is only slices.
type tier struct {
	Dir      string // for files
	HostRoom int64  // the host's budget, less the staging; zero for no budget
	Spills   bool
}

func chooseTier(c chooser, dir string, room int64) tier {
	switch c(6) {
	case 4:
		return tier{Dir: dir, HostRoom: room + 4*page} // each buffer from Allocate takes a page
	case 5:
		return tier{Dir: dir}
	}
	return tier{dir, room, true}
}

const hostAlign = 64 // of its replicas

var page = int64(os.Getpagesize())

// locksPages reports whether buffers from Allocate take the host's budget for good.
func (t tier) locksPages() bool { return t.HostRoom > 0 && !t.Spills }

// excuses reports whether err may fail any call. With no spill file, even a write-back can find
// the host full.
func (t tier) excuses(err error) bool {
	var full *tracker.OutOfMemoryError
	return t.locksPages() && errors.As(err, &full) && full.Device == "host"
}

func (c config) hostBudget() int64 { return c.HostRoom + int64(c.Devices)*roundUp(8<<10, page) }

func (c config) hostOptions() (opts []tracker.Option) {
	if c.HostRoom > 0 {
		opts = append(opts, tracker.HostBudget(c.hostBudget()))
	}
	if c.Spills {
		opts = append(opts, tracker.SpillDir(c.Dir))
	}
	return opts
}

// A file has a buffer's bytes between two edges, which must never change.
type file struct {
	*os.File
	before, after []byte
	unsynced      atomic.Bool
}

func (b *buffer) registerFile(tr *tracker.Tracker, c chooser, dir string, opts ...tracker.BufferOption) error {
	f, err := os.CreateTemp(dir, "")
	if err != nil {
		return err
	}
	edge := func() []byte { return bytes.Repeat([]byte{0xA5}, pick(c, 13, 0, 4095, 512)) }
	b.file = &file{File: f, before: edge(), after: edge()}
	if _, err := f.Write(slices.Concat(b.file.before, b.values(b.all()), b.file.after)); err != nil {
		return err
	}
	b.Buffer, err = tracker.RegisterFile[byte](tr, f, int64(len(b.file.before)), len(b.model), opts...)
	return err
}

// watchStore puts b's home, if that is on disk, under faults.
func (b *buffer) watchStore(faults *disktest.Faulty) {
	core := (*engine.Handle)(b.Buffer).Buffer()
	if b.onDisk = core.OnDisk; !b.onDisk {
		return
	}
	core.Used().WrapStore(func(s disk.Store) disk.Store {
		if b.file != nil {
			s = syncWatcher{s, b.file}
		}
		return faults.Wrap(s)
	})
}

// A syncWatcher notes syncs, and spares the test their time.
type syncWatcher struct {
	disk.Store
	file *file
}

func (s syncWatcher) WriteAt(p []byte, off int64) (int, error) {
	defer s.file.unsynced.Store(true)
	return s.Store.WriteAt(p, off)
}

func (s syncWatcher) Sync() error {
	s.file.unsynced.Store(false)
	return nil
}

// stored returns what b's slice or file has, just after a flush or a teardown.
func (b *buffer) stored() ([]byte, error) {
	f := b.file
	if f == nil {
		return b.xs, nil
	}
	all, err := os.ReadFile(f.Name())
	switch {
	case err != nil:
		return nil, err
	case len(all) != len(f.before)+len(b.model)+len(f.after) || !bytes.HasPrefix(all, f.before) || !bytes.HasSuffix(all, f.after):
		return nil, fmt.Errorf("the file of b%d has changed outside the buffer", b.ID())
	case f.unsynced.Load():
		return nil, fmt.Errorf("the file of b%d is not synced", b.ID())
	}
	return all[len(f.before):][:len(b.model)], nil
}

// closeFile follows the end of b.
func (b *buffer) closeFile() error {
	if b.file == nil {
		return nil
	}
	return errors.Join(b.file.Close(), os.Remove(b.file.Name()))
}

// checkHost holds the host to a budget, and to having given everything back once it has ended.
func checkHost(tr *tracker.Tracker, highest int64, ended bool) error {
	s, spill := tr.Host().Stats(), tr.Disk().Stats()
	if highest > 0 && s.Peak > roundUp(highest, page) || ended && s.Idle+s.Leased+s.Locked+s.Staging+s.Cached+spill.Held != 0 {
		return fmt.Errorf("the host has %+v with a peak of %d B, and the disk %+v", s.Usage, s.Peak, spill.Usage)
	}
	return nil
}

// diskOperations are added to the others where there is a tier. Repeats are weights.
var diskOperations = []func(*world){
	(*world).useOnHost, (*world).flush, (*world).register, (*world).useOnHost, (*world).evictFromHost, (*world).tuneHost,
	(*world).handOver, (*world).discard,
}

func (w *world) useOnHost() {
	as := make([]*access, 1+w.choose(2))
	for i := range as {
		as[i] = chooseAccess(w.choose, w.mems[0], w.buffer())
	}
	w.once(as)
}

// handOver writes on one device and reads on another, or on the same one after an eviction.
func (w *world) handOver() {
	b, from, to := w.buffer(), w.device(), w.device()
	lo, hi := w.choose.span(b.Len())
	w.once([]*access{plain(from, b, b.allow(write), lo, hi)})
	if from == to {
		w.evictFrom(from, b)
	}
	w.once([]*access{chooseAccess(w.choose, to, b)})
}

func (w *world) flush() {
	b := w.buffer()
	if b.busy(b.all(), false) {
		return
	}
	w.note("b%d.Flush", b.ID())
	err := b.Flush(w.ctx)
	if failed := errors.As(err, new(*tracker.FileError)) || !errors.Is(err, tracker.ErrLost); failed && !w.did(err, tracker.ErrLost) {
		return
	}
	w.noticeLosses()
	w.checkReport(err, b)
	stored, err := b.stored()
	w.ok(err)
	for i := range stored {
		if c := b.model[i]; c.fate == sound && stored[i] != c.value {
			w.fail("Flush left %#x in byte %d of b%d, which the model has as %+v", stored[i], i, b.ID(), c)
		}
	}
}

func (w *world) evictFromHost() {
	b := w.buffer()
	w.quiesce()
	w.note("m0.Evict(b%d)", b.ID())
	w.did(w.tr.Host().Evict(w.ctx, b.Buffer))
}

func (w *world) tuneHost() {
	if w.HostRoom == 0 {
		return
	}
	host := w.mems[0]
	w.quiesce()
	switch w.choose(4) {
	case 0:
		a := chooseAccess(w.choose, host, w.buffer())
		w.note("Hint %v", a)
		w.did(host.Hint(a.a, pick(w.choose, evict.Never, 1)), w.predict([]*access{a}).allowed...)
	case 1:
		w.note("m0.Trim")
		w.did(host.Trim(w.ctx))
	default:
		budget := w.hostBudget() - w.HostRoom + w.HostRoom*int64(pick(w.choose, 4, 1, 2, 8))/4
		w.note("m0.SetBudget(%d)", budget)
		var v verdict
		v.may(w.locksPages(), tracker.ErrOutOfMemory)
		if w.did(host.SetBudget(w.ctx, budget), v.allowed...) {
			host.highest = max(host.highest, budget)
		}
	}
}

// fitsHost reports whether the contract promises room for the part of as on the host.
func (w *world) fitsHost(as []*access) bool {
	var total int64
	for _, a := range as {
		if a.m.index == 0 && a.b.onDisk {
			total += roundUp(a.extent(), hostAlign)
		}
	}
	leased := slices.ContainsFunc(w.open, func(s *set) bool {
		return slices.ContainsFunc(s.as, func(a *access) bool { return a.m.index == 0 })
	})
	return total == 0 || w.HostRoom == 0 || !leased && total <= w.tr.Host().Room()
}
