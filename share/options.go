package share

import (
	"context"
	"fmt"

	"github.com/residency/residency/internal/shm"
	"github.com/residency/residency/tracker"
)

// An Option configures a call of this package. Calls ignore options that are not
// for them, so one list can serve them all.
type Option func(*config)

type config struct {
	dir     string
	replace bool
	kind    shm.Kind // of a buffer
	home    *tracker.Memory
	buffer  []tracker.BufferOption
	memory  []tracker.MemoryOption
}

// Dir keeps segments in an existing directory other than /dev/shm. It should be
// on a tmpfs, and other users must not be able to remove files from it.
func Dir(path string) Option { return func(c *config) { c.dir = path } }

// Replace makes Create and Publish take over a name that is in use. Those who
// have the old segment open keep it.
func Replace() Option { return func(c *config) { c.replace = true } }

// OnDevice makes the home of a buffer from Create or Open one allocation on a device, which
// every process maps. Leases and tasks there use it in place. With tracker.ReadOnly among the
// BufferOptions, this process maps it read-only.
//
// It works through CUDA, on OpenCL's CPU devices and on package sim; any other device gives
// errors.ErrUnsupported. Open gives ErrMismatch for another card than the creator's. The
// simulated devices under one shared budget count as one card.
//
// The buffer counts once against the creator's shared budget, as long as any process has it
// open. A memory with a budget of its own is charged for all of it.
func OnDevice(memory *tracker.Memory) Option {
	return func(c *config) { c.kind, c.home = shm.DeviceBuffer, memory }
}

// BufferOptions passes options from Create or Open to tracker.Register. They
// apply to this process alone. The default label is the buffer's name.
func BufferOptions(opts ...tracker.BufferOption) Option {
	return func(c *config) { c.buffer = append(c.buffer, opts...) }
}

// MemoryOptions passes options from Attach to tracker.Tracker.Attach.
func MemoryOptions(opts ...tracker.MemoryOption) Option {
	return func(c *config) { c.memory = append(c.memory, opts...) }
}

func configure(opts []Option) (config, error) {
	c := config{dir: shm.DefaultDir, kind: shm.Buffer}
	for _, opt := range opts {
		if opt != nil {
			opt(&c)
		}
	}
	if c.dir == "" {
		return c, fmt.Errorf("%w: an empty directory name", ErrInvalid)
	}
	return c, nil
}

// locate checks the arguments that calls on a name have in common.
func locate(ctx context.Context, name string, opts []Option) (config, shm.Path, error) {
	c, err := configure(opts)
	if err != nil {
		return c, "", err
	}
	path, err := shm.Locate(c.dir, name)
	if err == nil && ctx == nil {
		err = errNilContext
	}
	return c, path, err
}

var errNilContext = fmt.Errorf("%w: a nil context", ErrInvalid)
