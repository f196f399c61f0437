package main

import (
	"fmt"
	"regexp"
	"strings"
	"unicode/utf8"
)

// tokenizer.json's expressions are written for Oniguruma. Go's accept much of that syntax with
// another meaning: \s, \d, \w and \b know only ASCII, ^ and $ ignore lines, and classes do not nest.
// So the usual forms are translated, and the rest are refused.
//
// Go's expressions cannot look ahead either. These patterns do so in one place, to leave the last
// of several spaces to the word after them, so cut does that itself.
const (
	spaces     = `\t-\r\x{85}\p{Z}`
	runOfSpace = `\s+(?!\S)|\s+`
)

var (
	// patternItem matches a run of spaces, a class, an escape, an anchor or some flags.
	patternItem = regexp.MustCompile(regexp.QuoteMeta(runOfSpace) + `|\[(?:\\.|[^\]\\])*\]|\\.|[$^]|\(\?[a-zA-Z-]+`)
	// classItem matches an escape within a class, or what would combine classes.
	classItem = regexp.MustCompile(`\\.|\[|&&`)
	// sameInGo matches the items that need no translation.
	sameInGo = regexp.MustCompile(`^(?:\\[pPrnt\W]|\(\?i)$`)
)

// A cutter makes a word of each match of an expression.
type cutter struct{ *regexp.Regexp }

func newCutter(pattern string) (cutter, error) {
	var unknown []string
	withinClass := func(item string) string {
		switch {
		case item == `\s`:
			return spaces
		case item == `\d`:
			return `\p{Nd}`
		case !sameInGo.MatchString(item):
			unknown = append(unknown, item)
		}
		return item
	}
	translated := patternItem.ReplaceAllStringFunc(pattern, func(item string) string {
		switch {
		case item == runOfSpace:
			return `(?P<run>[` + spaces + `]{2,})|[` + spaces + `]`
		case item == `\s`:
			return `[` + spaces + `]`
		case item[0] == '[':
			return "[" + classItem.ReplaceAllStringFunc(item[1:], withinClass)
		}
		return withinClass(item)
	})
	re, err := regexp.Compile(translated)
	switch {
	case len(unknown) > 0:
		return cutter{}, fmt.Errorf("its Split pattern has %s, which is not known", strings.Join(unknown, " and "))
	case err != nil:
		return cutter{}, fmt.Errorf("its Split pattern: %w", err)
	case re.MatchString(""):
		return cutter{}, fmt.Errorf("its Split pattern %s can match nothing at all", pattern)
	}
	return cutter{re}, nil
}

// cut returns the matches in text, and what lies between them.
func (c cutter) cut(text string, _ bool) (words []string) {
	run := c.SubexpIndex("run")
	for text != "" {
		m := c.FindStringSubmatchIndex(text)
		if m == nil {
			return append(words, text)
		}
		lo, hi := m[0], m[1]
		if run >= 0 && m[2*run] >= 0 && hi < len(text) {
			_, last := utf8.DecodeLastRuneInString(text[:hi])
			hi -= last
		}
		if lo > 0 {
			words = append(words, text[:lo])
		}
		words, text = append(words, text[lo:hi]), text[hi:]
	}
	return words
}
