package compress

import "encoding/binary"

const (
	windowSize = 15
	// With a higher window, a code plus the lowest exponent would carry into the next element.
	maxLowest = 0xff - zeroCode

	// Counting every element would take longer than coding it. The step is a prime, or in rows of
	// most widths it would meet the same few columns.
	sampleStep = 61
)

// chooseWindow returns the lowest of the consecutive exponents that most of a sample of plain has.
func chooseWindow(plain []byte) (lowest int) {
	var counts [256]int
	for i := 0; i < len(plain); i += sampleStep * elementBytes {
		counts[exponent(binary.LittleEndian.Uint16(plain[i:]))]++
	}
	// Of equals it takes the lowest: weights end sharply at the top, and thin out slowly towards zero.
	most := -1
	for from := 1; from <= maxLowest; from++ {
		inside := 0
		for _, n := range counts[from : from+windowSize] {
			inside += n
		}
		if inside > most {
			most, lowest = inside, from
		}
	}
	return lowest
}
