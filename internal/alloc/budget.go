package alloc

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/residency/residency/device"
)

// marginShare is the fraction of a device that the default budget leaves for
// the driver's own rounding and for programs.
const marginShare = 64

func resolveBudget(info device.Info, n int64) (int64, error) {
	if n == 0 {
		n = info.Capacity - info.Overhead
		n -= n / marginShare
	}
	if n <= 0 || n > info.Capacity {
		return 0, fmt.Errorf("pool: budget of %d B on %s, which has %d: %w", n, info.Name, info.Capacity, device.ErrInvalid)
	}
	return n, nil
}

// The budget bounds two things. Live blocks and reservations add up to no more
// than it. So do chunks and reservations, except that the last unit may stick out.

// fits reports whether the pool would be within limit with n more bytes reserved.
func (p *Pool) fits(limit, n int64) bool {
	left := limit - p.reserved - n
	return p.inUse <= left && p.taken <= p.WholeUnits(left)
}

// unused returns the bytes that further blocks may add up to.
func (p *Pool) unused() int64 { return p.limit - p.reserved - p.inUse }

// untaken returns the cost that further chunks may have.
func (p *Pool) untaken() int64 { return p.WholeUnits(p.limit-p.reserved) - p.taken }

// obtainable returns what untaken can become with no live block or reservation ending.
func (p *Pool) obtainable() int64 { return p.WholeUnits(p.limit-p.reserved) - p.occupied }

// Reservable returns the most that Reserve could take now, in whole units if the
// unreserved part of the budget is.
func (p *Pool) Reservable() int64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	left := p.limit - p.reserved
	if left%p.unit == 0 {
		return left - p.occupied
	}
	return left - max(p.inUse, p.occupied-p.unit+1)
}

// makeRoom returns the next chore towards giving the driver n bytes back.
// Until the cache alone is enough that is a wait, because a pending block may
// turn out to be just what the caller needs.
func (p *Pool) makeRoom(ctx context.Context, n int64) chore {
	if n <= p.idle {
		return chore{release: p.retire(n)}
	}
	return chore{wait: p.enlist(ctx)}
}

// Reserve is pool.Pool.Reserve. It returns a *FullError if n bytes do not fit.
func (p *Pool) Reserve(ctx context.Context, n int64) error {
	if n < 0 {
		return fmt.Errorf("pool: reserving %d B: %w", n, device.ErrInvalid)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for !p.shut() {
		if n > 0 && n > p.unused() {
			return p.full(n, nil)
		}
		if n == 0 || p.fits(p.limit, n) {
			p.reserved += n
			p.peak = max(p.peak, p.allocated())
			p.notify()
			return nil
		}
		forChunks := p.WholeUnits(p.limit - p.reserved - n)
		if p.occupied > forChunks {
			return p.full(n, nil)
		}
		next := p.makeRoom(ctx, p.taken-forChunks)
		p.mu.Unlock()
		err := p.do(ctx, next)
		p.mu.Lock()
		if err != nil {
			return fmt.Errorf("pool: reserving %d B on %s: %w", n, p.info.Name, err)
		}
	}
	return errClosed
}

// Unreserve is pool.Pool.Unreserve.
func (p *Pool) Unreserve(n int64) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if n < 0 || n > p.reserved {
		return fmt.Errorf("pool: unreserving %d B of %d: %w", n, p.reserved, device.ErrInvalid)
	}
	p.reserved -= n
	p.notify()
	return nil
}

// Trim is pool.Pool.Trim.
func (p *Pool) Trim(ctx context.Context) error {
	early := p.releaseIdle() // need not wait for any event
	if left, err := p.drain(ctx); err != nil {
		return errors.Join(early, fmt.Errorf("pool: trimming with %d pending blocks: %w", left, err))
	}
	return errors.Join(early, p.releaseIdle())
}

// SetBudget is pool.Pool.SetBudget.
func (p *Pool) SetBudget(ctx context.Context, n int64) error {
	n, err := resolveBudget(p.info, n)
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.targets = append(p.targets, n)
	p.updateLimit()
	defer func() {
		i := slices.Index(p.targets, n)
		p.targets = slices.Delete(p.targets, i, i+1)
		p.updateLimit()
	}()

	for !p.shut() {
		var next chore
		switch over := p.taken - p.WholeUnits(n-p.reserved); {
		case p.fits(n, 0):
			p.budget = n
			return nil
		case p.idle > 0 && over > 0:
			next.release = p.retire(over)
		default:
			next.wait = p.enlist(ctx)
		}
		p.mu.Unlock()
		err := p.do(ctx, next)
		p.mu.Lock()
		if err != nil {
			return fmt.Errorf("pool: lowering the budget to %d B with %d allocated: %w", n, p.allocated(), err)
		}
	}
	return errClosed
}

func (p *Pool) updateLimit() {
	p.limit, p.peak = p.budget, max(p.peak, p.allocated())
	for _, n := range p.targets {
		p.limit = min(p.limit, n)
	}
	p.notify()
}

// A Supply is what the driver has left, which other programs can make less than the
// budget.
type Supply struct {
	Available int64 // bytes that no program has taken
	Ceiling   int64 // those, and all that the pool has taken or reserved
}

// Measure asks the driver how much it has left, and reports whether it could tell.
// If the pool allocates meanwhile, Ceiling errs upwards.
func (p *Pool) Measure() (s Supply, ok bool) {
	if p.info.Gauge == nil {
		return s, false
	}
	p.mu.Lock()
	returned, reserved := p.returned, p.reserved
	p.mu.Unlock()
	available, err := p.info.Gauge.Available()
	p.mu.Lock()
	defer p.mu.Unlock()
	return Supply{available, available + p.taken + p.returned - returned + max(reserved, p.reserved)}, err == nil
}

// Lower is SetBudget, except that it gives a *FullError rather than wait for a live
// block.
func (p *Pool) Lower(ctx context.Context, n int64) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for !p.shut() {
		forChunks := p.WholeUnits(n - p.reserved)
		if p.inUse+p.reserved > n || p.occupied > forChunks {
			return p.full(0, nil)
		}
		if p.fits(n, 0) {
			p.budget = n
			p.updateLimit()
			return nil
		}
		next := p.makeRoom(ctx, p.taken-forChunks)
		p.mu.Unlock()
		err := p.do(ctx, next)
		p.mu.Lock()
		if err != nil {
			return fmt.Errorf("pool: lowering the budget to %d B: %w", n, err)
		}
	}
	return errClosed
}
