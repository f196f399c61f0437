package compress

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/residency/residency/internal/testdev"
)

// FuzzRoundTrip codes any bytes, set among weights, with any window. It decodes any run of them.
func FuzzRoundTrip(f *testing.F) {
	f.Add([]byte{0, 0, 0, 0x80, 0x80, 0x7f, 0xff, 0xff, 1, 0}, uint16(2715), uint8(112), uint32(0), uint16(0), uint16(9000))
	f.Add(testdev.Pattern(9001, 1), uint16(3), uint8(maxLowest-1), uint32(1<<32-100), uint16(77), uint16(3001))
	background := bytesOf(weights(1<<16, 1))
	f.Fuzz(func(t *testing.T, data []byte, before uint16, window uint8, first uint32, lo, n uint16) {
		plain := slices.Concat(background[:int(before)*elementBytes], data[:len(data)&^1], background[:elementBytes])
		from := int(lo) % (len(plain) / elementBytes)
		want := plain[from*elementBytes : min(len(plain), (from+int(n)+1)*elementBytes)]
		got := make([]byte, len(want))
		for at := 0; at < len(plain); {
			var p page
			taken := p.encode(plain[at:], int(first)+at/elementBytes, 1+int(window)%maxLowest)
			if at+taken > from*elementBytes && at < from*elementBytes+len(want) {
				p.decode(got, first+uint32(from))
			}
			at += taken
		}
		testdev.Same(t, got, want)
	})
}

func TestEveryPatternComesBackUnderEveryWindow(t *testing.T) {
	xs := make([]uint16, 1<<16)
	for i := range xs {
		xs[i] = uint16(i * 129) // so that neighbours have neighbouring exponents
	}
	for lowest := 1; lowest <= maxLowest; lowest++ {
		plain, got := bytesOf(xs), make([]byte, len(xs)*elementBytes)
		for at := 0; at < len(plain); {
			var p page
			at += p.encode(plain[at:], at/elementBytes, lowest)
			p.decode(got, 0)
		}
		testdev.Same(t, got, plain)
	}
}

func TestThePTXIsOfTodaysSource(t *testing.T) {
	sum := sha256.Sum256([]byte(strings.ReplaceAll(openCL, "\r\n", "\n")))
	if !strings.Contains(ptx, fmt.Sprintf("%x", sum)) {
		t.Error("decode.cl has changed: run go generate")
	}
}
