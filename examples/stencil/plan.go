package main

import (
	"errors"
	"fmt"
	"image"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/examples/support/backend"
)

var errBudget = errors.New("bad -budget")

// A plan cuts a picture into tiles, and shares them among devices.
type plan struct {
	stride, height int // bytes in a row, and rows
	tileRows       int
	devices        int
	steps          int
	budget         int64 // of each device
}

// A tile is a band of whole rows. Its fields count bytes.
type tile struct {
	lo, hi       int
	above, below int // where its halo rows start; the picture's edge repeats
	stride       int
}

// newPlan fits tiles to the budget. A zero budget gives the devices together
// two fifths of the data, or what one tile needs if that is more.
func newPlan(img *image.NRGBA, devs []device.Device, budget int64, steps int) (plan, error) {
	p := plan{stride: img.Stride, height: img.Rect.Dy(), devices: len(devs), steps: steps, budget: budget}

	var least int64 // for a tile of one row, its halo and its result
	for _, d := range devs {
		info := d.Info()
		if budget > info.Capacity {
			return plan{}, fmt.Errorf("%w: %v is more than the %v that %s has",
				errBudget, backend.Size(budget), backend.Size(info.Capacity), info.Name)
		}
		least = max(least, 4*int64(roundUp(p.stride, int(info.Align))))
	}
	if budget == 0 {
		p.budget = max(least, p.dataSize()*2/5/int64(len(devs)))
	}
	if p.budget < least {
		return plan{}, fmt.Errorf("%w: %v is too small for one tile, which needs %d bytes",
			errBudget, backend.Size(budget), least)
	}

	// With room for several tiles, some stay from one step to the next.
	tileSize := min(p.budget/12, int64(len(img.Pix)/len(devs)))
	for _, d := range devs {
		tileSize = min(tileSize, d.Info().MaxAlloc)
	}
	p.tileRows = max(1, int(tileSize)/p.stride)
	return p, nil
}

// dataSize is the size of both buffers.
func (p plan) dataSize() int64 { return 2 * int64(p.stride) * int64(p.height) }

// tiles returns each device's tiles for a step, in the order of work. A device
// keeps its share of the rows, so only halos travel between devices. Odd steps
// run backwards, and so start on the tiles that have not been evicted yet.
func (p plan) tiles(step int) [][]tile {
	shares := make([][]tile, p.devices)
	for i := range shares {
		first, end := p.height*i/p.devices, p.height*(i+1)/p.devices
		for y := first; y < end; y += p.tileRows {
			shares[i] = append(shares[i], p.tile(y, min(y+p.tileRows, end)))
		}
		if step%2 == 1 {
			slices.Reverse(shares[i])
		}
	}
	return shares
}

func (p plan) tile(first, end int) tile {
	return tile{
		lo:     first * p.stride,
		hi:     end * p.stride,
		above:  max(first-1, 0) * p.stride,
		below:  min(end, p.height-1) * p.stride,
		stride: p.stride,
	}
}

func roundUp(n, multiple int) int { return (n + multiple - 1) / multiple * multiple }
