package transfer

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/testdev"
)

// drawList returns count of the first 2×count rows: in any order, or in a few runs.
func drawList(rng *rand.Rand, count int, origin int64) List {
	l, all := List{Origin: origin}, rng.Perm(2*count)
	for i, inRuns := 0, rng.IntN(3) == 0; i < count; i++ {
		if inRuns {
			all[i] = i + i*3/count*(count/3)
		}
		l.Rows = append(l.Rows, int32(all[i]))
	}
	return l
}

func modelRows(dst, src []byte, r Rows) {
	for i := range r.len() {
		copy(dst[r.Dst.at(i, r.Width):][:r.Width], src[r.Src.at(i, r.Width):])
	}
}

func TestRowsArriveByEveryRoute(t *testing.T) {
	everywhere(t, func(r *rig) {
		rng := rand.New(rand.NewPCG(1, 2))
		for _, width := range []int64{1, 3, 4, 12, 16, 256, 4096, 40 << 10, 200 << 10} {
			for _, count := range []int{1, 9, int(min(3000, 3<<20/width))} {
				size := 2*int64(count)*width + 32
				draw := func() Rows {
					return Rows{width, drawList(rng, count, 16*rng.Int64N(3)), drawList(rng, count, rng.Int64N(3))}
				}
				host, want := r.host(size, rng.IntN(2) == 0), noise(size+1)
				mem, other, wantOther := r.alloc(want), r.alloc(noise(size+2)), noise(size+2)

				rows := draw()
				testdev.OK(r, r.UploadRows(r.Context(), mem, host, rows, 0))
				modelRows(want, host.Bytes, rows)
				rows = draw()
				testdev.OK(r, r.CopyRows(mem, nil, rows))
				modelRows(want, make([]byte, size), rows)
				rows = draw()
				testdev.OK(r, r.CopyRows(other, mem, rows))
				modelRows(wantOther, want, rows)
				rows, wantHost := draw(), bytes.Clone(host.Bytes)
				testdev.OK(r, r.DownloadRows(r.Context(), other, host, rows, 0))
				modelRows(wantHost, wantOther, rows)
				if !bytes.Equal(r.read(mem), want) || !bytes.Equal(r.read(other), wantOther) || !bytes.Equal(host.Bytes, wantHost) {
					r.Fatalf("%d rows of %d B differ", count, width)
				}
			}
		}
	})
}

func TestScatteredRowsTakeAFewCopies(t *testing.T) {
	const count, width = 20000, 1024 // more than the dock holds
	r, rng := simRig(t, device.PinHost), rand.New(rand.NewPCG(3, 4))
	rows := Rows{Width: width}
	for _, at := range rng.Perm(count) {
		rows.Dst.Rows, rows.Src.Rows = append(rows.Dst.Rows, int32(at)), append(rows.Src.Rows, int32(at*7%count))
	}
	host, want := r.host(count*width, false), make([]byte, count*width)
	mem := r.alloc(want)
	r.atMost(50, func() error { return r.UploadRows(t.Context(), mem, host, rows, 0) })
	modelRows(want, host.Bytes, rows)
	rows.Dst, rows.Src = rows.Src, rows.Dst
	back := Host{Bytes: make([]byte, count*width)}
	r.atMost(50, func() error { return r.DownloadRows(t.Context(), mem, back, rows, 0) })
	if !bytes.Equal(r.read(mem), want) || !bytes.Equal(back.Bytes, host.Bytes) {
		t.Error("the rows differ")
	}
	if testdev.OK(t, r.Shed(t.Context())); r.Reserved() != 0 {
		t.Errorf("%d B are still reserved", r.Reserved())
	}
}
