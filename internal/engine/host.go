package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"

	"github.com/residency/residency/device"
	"github.com/residency/residency/evict"
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/engine/copier"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/engine/hostpin"
	"github.com/residency/residency/internal/hostmem"
	"github.com/residency/residency/internal/transfer"
	"github.com/residency/residency/region"
)

// This file sets up the host's memory and the disk. The host has a room and a link as a device
// does, for the replicas of buffers whose home is the disk.

// With no HostBudget, the cache of files gets one part in cacheShare of the memory that the
// process may use. It can all be pinned, and the program's own data needs the rest.
const cacheShare = 4

func (t *Tracker) openHost() {
	c, d := &t.config, &t.domain
	t.ram, t.homes = hostpin.New(d.Log), new(hostmem.Arena)
	info := t.ram.Info()
	budget := cmp.Or(min(max(c.HostBudget, 0), info.Capacity), hostmem.Limit()/cacheShare)
	pool, _ := alloc.New(t.ram, alloc.Config{Budget: budget}) // nothing can be wrong with these
	t.host, t.disk = t.newMemory(copier.Host, fault.HostName, info), t.newMemory(copier.Disk, "disk", device.Info{})
	d.Host, d.Disk = &t.host.mem, &t.disk.mem
	d.Host.Serial, d.Disk.Serial = serials.Add(1), serials.Add(1)
	d.Host.Link = transfer.New(t.ram, transfer.Config{Log: d.Log})
	t.host.openRoom(pool, evict.New())
	if c.Err == nil && d.HostBudgeted && c.SpillDir != "" {
		var err error
		if t.spill, err = t.buffers.files.NewSpill(c.SpillDir, c.SpillLimit); err != nil {
			c.Err = fmt.Errorf("tracker: %w", err)
		}
	}
}

// closeHost follows the end of every buffer.
func (t *Tracker) closeHost(ctx context.Context) {
	err := t.host.release(ctx)
	if t.spill != nil {
		err = errors.Join(err, t.spill.Close())
	}
	t.buffers.files.Wait()
	if err != nil {
		t.domain.Log.Warn("releasing the host's resources failed", "error", err)
	}
}

// mapHome gives an owned buffer its host bytes.
func (t *Tracker) mapHome(b *Buffer) error {
	get := hostmem.Alloc
	if b.IsMapped() {
		get = t.homes.Alloc
	}
	mem, err := get(b.Size())
	if err != nil {
		return fault.Reworded(fault.ErrOutOfMemory, "tracker: out of host memory: %d B for buffer %q: %v", b.Size(), b, err)
	}
	if !t.buffers.locate(b, &mem[0]) && b.IsMapped() {
		t.homes.Free(mem)
	}
	return nil
}

// unmapHome gives up mem, which b had until it ended. The addresses stay mapped as long as b is
// reachable, so that a slice which outlives its lease is stale and not fatal.
func (t *Tracker) unmapHome(b *Buffer, mem []byte) {
	if mem != nil && b.IsMapped() {
		hostmem.Release(b.WholePages(mem, region.Range{Hi: b.Size()}))
		runtime.AddCleanup(b, t.homes.Free, mem)
	}
}
