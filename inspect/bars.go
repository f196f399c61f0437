package inspect

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/residency/residency/internal/observe"
)

// A bar draws one buffer in one memory.
type bar struct {
	memory uint64
	Name   string
	Layers []layer // back to front
	Valid  int64   // bytes, the dirty ones included
}

// A layer is the spans of one kind, as an SVG path in a box of barWidth by 16.
type layer struct {
	Kind spanKind
	Path string
}

// Spans are widened to whole units and merged. That keeps a single byte visible,
// and bounds the size of a bar however many spans it has.
const barWidth = 1000

// drawBars returns a bar for the host, and for each other memory that has some of b.
// Lost bytes are drawn on the host's.
func drawBars(b bufferInfo, host uint64) []bar {
	bars := []bar{{memory: host}}
	for rest := b.Spans; len(rest) > 0; {
		first, n := rest[0], 1
		for n < len(rest) && rest[n].Memory == first.Memory && rest[n].Kind == first.Kind {
			n++
		}
		if memory := cmp.Or(first.Memory, host); bars[len(bars)-1].memory != memory {
			bars = append(bars, bar{memory: memory})
		}
		bars[len(bars)-1].add(rest[:n], b.Size)
		rest = rest[n:]
	}
	slices.SortFunc(bars[0].Layers, func(a, b layer) int { return cmp.Compare(a.Kind, b.Kind) }) // lost goes in front
	return bars
}

// add draws spans of one kind, which are in the order of their starts.
func (b *bar) add(spans []spanInfo, size int64) {
	kind := observe.SpanKind(spans[0].Kind)
	top, height := 0, 11
	if kind == observe.ReadLeased || kind == observe.WriteLeased {
		top, height = 12, 4
	}
	var path []byte
	for i := 0; i < len(spans); {
		lo, hi := spans[i].units(size)
		for i++; i < len(spans); i++ {
			nextLo, nextHi := spans[i].units(size)
			if nextLo > hi {
				break
			}
			hi = max(hi, nextHi)
		}
		path = fmt.Appendf(path, "M%d %dH%dv%dH%dz", lo, top, hi, height, lo)
	}
	b.Layers = append(b.Layers, layer{spans[0].Kind, string(path)})

	if kind == observe.Valid || kind == observe.Dirty {
		for _, s := range spans {
			b.Valid += s.Hi - s.Lo
		}
	}
}

func (s spanInfo) units(size int64) (lo, hi int) {
	at := func(offset int64) int { return int(math.Round(barWidth * float64(offset) / float64(max(size, 1)))) }
	lo = min(at(s.Lo), barWidth-1)
	return lo, max(at(s.Hi), lo+1)
}
