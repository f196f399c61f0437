package cumem

import (
	"errors"
	"os"
	"sync"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/cu"
	"github.com/residency/residency/internal/stream"
)

// A mapping is the State of a shared block.
type mapping struct {
	at      cu.Ptr   // immutable
	size    int64    // immutable; whole units
	readers sync.Map // the other cu.Devices that may read it
}

// AllocShared keeps no handle: the mapping and the descriptor keep the memory.
func (d *driver) AllocShared(size int64, s *device.Shared) (b stream.Block, err error) {
	m, file := &mapping{size: (size + d.Info.Granularity - 1) &^ (d.Info.Granularity - 1)}, s.File
	err = d.do(func() (err error) {
		if file == nil {
			file, err = d.export(m.size)
		}
		if err == nil {
			err = d.mapFile(m, file, s.File == nil, s.ReadOnly)
		}
		return err
	})
	if err != nil {
		if file != s.File {
			err = errors.Join(err, file.Close())
		}
		return b, err
	}
	s.File = file
	return stream.Block{Handle: uint64(m.at), Size: size, State: m}, nil
}

// export makes memory, and returns its descriptor.
func (d *driver) export(size int64) (*os.File, error) {
	h, err := d.lib.Create(d.id, size)
	if err != nil {
		return nil, err
	}
	var file *os.File
	fd, err := d.lib.Export(h)
	if err == nil {
		closeOnExec(fd) // or any child would keep the memory
		file = os.NewFile(fd, "device memory")
	}
	return file, errors.Join(err, d.lib.Release(h))
}

// mapFile sets m.at. It clears the memory if that is new.
func (d *driver) mapFile(m *mapping, file *os.File, isNew, readOnly bool) error {
	h, err := d.lib.Import(file.Fd())
	if err != nil {
		return err
	}
	m.at, err = d.lib.Map(h, m.size)
	if err = errors.Join(err, d.lib.Release(h)); err == nil {
		err = d.lib.Allow(d.id, m.at, m.size, isNew || !readOnly)
	}
	if err == nil && isNew {
		err = d.clear(m)
	}
	if err == nil && isNew && readOnly {
		err = d.lib.Allow(d.id, m.at, m.size, false)
	}
	if err != nil && m.at != 0 {
		return errors.Join(err, d.lib.Unmap(m.at, m.size))
	}
	return err
}

// clear uses a stream of its own, so that it waits for none of the caller's commands.
func (d *driver) clear(m *mapping) error {
	const step = 1 << 30 // drivers count in 32 bits here and there
	s, err := d.lib.NewStream()
	if err != nil {
		return err
	}
	for done := int64(0); done < m.size && err == nil; done += step {
		err = d.lib.Fill(s, m.at+cu.Ptr(done), min(step, m.size-done), 0)
	}
	return errors.Join(err, d.lib.Finish(s), d.lib.DestroyStream(s))
}

// reach comes before d copies from src, which may be nil. Peer access does not extend to a mapping.
func (d *driver) reach(src *stream.Mem) error {
	if src == nil {
		return nil
	}
	m, _ := src.State().(*mapping)
	if m == nil || src.Driver().(*driver).id == d.id {
		return nil
	}
	if _, allowed := m.readers.Load(d.id); allowed {
		return nil
	}
	err := d.lib.Allow(d.id, m.at, m.size, false)
	if err == nil {
		m.readers.Store(d.id, true)
	}
	return err
}
