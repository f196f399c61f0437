package tracker

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/residency/residency/evict"
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/disk"
	"github.com/residency/residency/internal/hook"
	"github.com/residency/residency/internal/hostmem"
	"github.com/residency/residency/internal/transfer"
	"github.com/residency/residency/tracker/internal/hostpin"
	"github.com/residency/residency/tracker/internal/ranking"
)

// This file sets up the host's memory and the disk. The host has a pool, a policy and a link as
// a device does, for the replicas of buffers whose home is the disk.

const hostName = "host"

// With no HostBudget, the cache of files gets one part in cacheShare of the memory that the
// process may use. It can all be pinned, and the program's own data needs the rest.
const cacheShare = 4

type hostConfig struct {
	hostBudgeted bool // HostBudget was given, so staging and buffers from Allocate count too
	firstBudget  int64
	spillDir     string
	spillLimit   int64
}

// HostBudget limits the host memory that the tracker takes for data: buffers from Allocate,
// the cached bytes of files, and staging. Registered slices are not counted. The budget counts
// whole pages, and each Attach takes up to an eighth of it for staging. For a CUDA device,
// cached bytes that are copied again and again are pinned, unless its Staging is zero.
//
// Without this option only the cached bytes of files have a budget, which is a quarter of the
// memory that the machine or the container allows.
//
// The host's Stats, Room, SetBudget, Trim, Hint and Evict work as a device's do. Past the
// budget, bytes from Allocate go to SpillDir. With none, they count as Usage.Locked, and
// running out gives an *OutOfMemoryError that names the host.
//
// If an option of New is bad, Attach and every call that makes a buffer return the error.
func HostBudget(bytes int64) Option {
	return func(t *Tracker) {
		if t.hostBudgeted, t.firstBudget = true, bytes; bytes <= 0 {
			t.broken = fail(ErrInvalid, "host budget of %d B", bytes)
		}
	}
}

// SpillDir names the folder for the spill file, which takes the bytes from Allocate that do
// not fit a HostBudget. Only the user can read the file, and it is gone once the tracker is
// closed or the process has ended.
func SpillDir(dir string) Option {
	return func(t *Tracker) {
		if t.spillDir = dir; dir == "" {
			t.broken = fail(ErrInvalid, "no name for the spill folder")
		}
	}
}

// SpillLimit limits the size of the spill file. Past it, a call that has to spill fails with a
// *FileError, as on a full disk.
func SpillLimit(bytes int64) Option {
	return func(t *Tracker) {
		if t.spillLimit = bytes; bytes <= 0 {
			t.broken = fail(ErrInvalid, "spill limit of %d B", bytes)
		}
	}
}

// Disk returns the memory that stands for all files and the spill file, in Where and for
// Stats. It gives no leases. Its Uploaded is the bytes written, and its Downloaded those read.
// Its Budget is the SpillLimit, and its Held what the spill file has in use.
func (t *Tracker) Disk() *Memory {
	if t == nil {
		return nil
	}
	return t.disk
}

func (t *Tracker) openHost() {
	t.ram, t.homes = hostpin.New(t.log), new(hostmem.Arena)
	info := t.ram.Info()
	budget := cmp.Or(min(max(t.firstBudget, 0), info.Capacity), hostmem.Limit()/cacheShare)
	pool, _ := alloc.New(t.ram, alloc.Config{Budget: budget}) // nothing can be wrong with these
	t.host = &Memory{
		t: t, serial: flags(serials.Add(1)), name: hostName, info: info, pool: pool, ranking: ranking.New[*replica](evict.New()),
		link: transfer.New(t.ram, transfer.Config{Log: t.log}),
	}
	if t.hostBudgeted {
		t.charging = make(chan struct{}, 1)
	}
	t.disk = &Memory{t: t, serial: flags(serials.Add(1)), name: "disk"}
	hook.Offer[hook.Memory](t.host, memoryHooks{t.host})
	hook.Offer[hook.Memory](t.disk, memoryHooks{t.disk})
	if t.broken == nil && t.hostBudgeted && t.spillDir != "" {
		var err error
		if t.spill, err = t.buffers.files.NewSpill(t.spillDir, t.spillLimit); err != nil {
			t.broken = fmt.Errorf("tracker: %w", err)
		}
	}
}

// closeHost follows the end of every buffer.
func (t *Tracker) closeHost(ctx context.Context) {
	err := errors.Join(t.host.link.Close(), t.host.pool.Close(context.WithoutCancel(ctx)))
	if t.spill != nil {
		err = errors.Join(err, t.spill.Close())
	}
	t.buffers.files.Wait()
	if err != nil {
		t.log.Warn("releasing the host's resources failed", "error", err)
	}
}

// makeOwned makes b a buffer from Allocate, and returns its home if that is the spill file.
func (t *Tracker) makeOwned(b *buffer) (store disk.Store, _ error) {
	if b.owned = true; t.spill != nil {
		store = t.spill.Area(b.size())
	}
	return store, nil
}

func (t *Tracker) spillUsage() (u Usage) {
	if t.spill != nil {
		u.Budget, u.Held = t.spillLimit, t.spill.Used()
		u.Free = max(0, u.Budget-u.Held)
	}
	return u
}

// stagingLimit returns the host memory that the next device's link may take, or zero for any.
// It is set aside for good, so that a write-back to the disk never waits for room.
func (t *Tracker) stagingLimit() int64 {
	const least = 8 << 10
	if !t.hostBudgeted {
		return 0
	}
	return max(least, t.host.Room()/stagingShare)
}

func (m *Memory) chargeStaging() error {
	host := m.t.host
	if !m.t.hostBudgeted {
		return nil
	}
	n := host.pool.WholeUnits(m.link.HostBytes())
	err := host.reserve(context.Background(), n, true)
	if err == nil {
		m.staging.Store(n)
		host.staging.Add(n)
	}
	return err
}

func (m *Memory) refundStaging() {
	n := m.staging.Swap(0)
	m.t.host.staging.Add(-n)
	m.t.host.refund(n)
}

func (b *buffer) homeMemory() *Memory {
	if b.onDisk {
		return b.t.disk
	}
	return b.t.host
}

// hostBytes returns the host memory in which r's offsets count.
func (r *replica) hostBytes() []byte {
	if r.storage == nil {
		return r.st.buf.bytes()
	}
	return hostmem.Bytes(r.mem)
}

// hostBytes returns the bytes of g, which is on the host, from its lowest to its highest.
func (g *grant) hostBytes() []byte { return g.replica.hostBytes()[g.offset:][:g.size():g.size()] }
